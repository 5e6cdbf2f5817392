"""Ray Data with checkpoints: Parquet in and out, and an async actor on each core that asks for many rows at once."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import openai
import pyarrow
import ray
from pyarrow import parquet
from ray.data.checkpoint import CheckpointConfig

from benchmarks.systems import RunJob
from benchmarks.systems.bare_loop import ask_model, open_session, user
from benchmarks.workloads import ROW, row_prompt

# An actor works on four batches at once. A block is what one checkpoint covers, and so what a crash repeats.
_BATCH_ROWS, _BLOCK_ROWS = 32, 1000


class _Asker:
    """An actor's work on a batch. Its client is opened on first use, on the actor's event loop."""

    def __init__(self, server: str, client: str) -> None:
        self._server, self._ask = server, self._with_openai if client == "openai" else self._with_aiohttp

    async def __call__(self, batch: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        yield {"id": batch["id"], "answer": await asyncio.gather(*map(self._ask, batch["prompt"]))}

    @cached_property
    def _openai(self) -> openai.AsyncOpenAI:
        url, transport = ROW.base_url(self._server), openai.DefaultAioHttpClient()
        return openai.AsyncOpenAI(base_url=url, api_key="unused", http_client=transport)

    @cached_property
    def _http(self) -> Any:
        return open_session()

    async def _with_openai(self, prompt: str) -> str:
        create = self._openai.chat.completions.create
        stream = await create(model="m", messages=[{"role": "user", "content": prompt}], stream=True)
        return "".join([choice.delta.content or "" async for chunk in stream for choice in chunk.choices])

    async def _with_aiohttp(self, prompt: str) -> str:
        return str((await ask_model(self._http, self._server, ROW, [user(prompt)], []))["content"])


@asynccontextmanager
async def open_job(server: str, folder: Path, client: str) -> AsyncIterator[RunJob]:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.checkpoint_config = CheckpointConfig(id_column="id", checkpoint_path=str(folder / "checkpoints"))
    cores = int(ray.cluster_resources()["CPU"])

    async def run(rows: int) -> AsyncIterator[tuple[int, str]]:
        (folder / "in").mkdir()
        for start in range(1, rows + 1, _BLOCK_ROWS):
            numbers = list(range(start, min(start + _BLOCK_ROWS, rows + 1)))
            block = pyarrow.table({"id": numbers, "prompt": [row_prompt(number) for number in numbers]})
            parquet.write_table(block, folder / "in" / f"{start}.parquet")
        ray.data.read_parquet(str(folder / "in"), override_num_blocks=-(-rows // _BLOCK_ROWS)).map_batches(
            _Asker,
            fn_constructor_args=(server, client),
            batch_size=_BATCH_ROWS,
            compute=ray.data.ActorPoolStrategy(size=cores),
            # With whole cores, the actors would leave none for reading and writing.
            num_cpus=0.25,
        ).write_parquet(str(folder / "out"))
        for row in parquet.read_table(folder / "out").to_pylist():
            yield row["id"], row["answer"]

    yield run
