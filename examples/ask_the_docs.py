"""An agent answers a question from Greenroom's own docs.

    python examples/ask_the_docs.py "What happens if a tool crashes halfway through?"

It needs the retrieval extra. OPENAI_EMBEDDING_MODEL names a real embedder.
"""

import asyncio
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from greenroom import Agent, Chain, Message, OpenAIEmbedder, Runner, tool
from greenroom.components.retrieval import FolderLoader, SQLiteIndex, TextSplitter
from greenroom.testing import Reply, call
from models import choose_embedder, choose_model

DOCS = Path(__file__).resolve().parent.parent / "docs"
QUESTION = "What happens to a tool call whose outcome is lost in a crash?"
INSTRUCTION = "Search the docs, and answer only from what you find. Name the pages that you used."


async def answer(question: str, embedder: OpenAIEmbedder, folder: Path) -> None:
    index = SQLiteIndex(folder / "docs.db", embedder)
    splitter = TextSplitter(800, markdown=True)
    ingest = Chain(str, list[str]).then(FolderLoader(DOCS)).then(splitter).then(index.indexer()).compile()
    print(f"Indexed {len(await ingest.invoke('.'))} passages.")

    @tool(idempotent=True)
    async def search_docs(query: str) -> str:
        """Find the passages of Greenroom's manual that are nearest in meaning to the query."""
        passages = await index.retriever(top_k=3).invoke(query)
        for passage in passages:
            print(f"  found {passage.id} ({passage.score:.2f})")
        return "\n\n---\n\n".join(f"From {each.metadata['source']}:\n{each.text}" for each in passages)

    librarian = Agent("librarian", choose_model(understudy), instruction=INSTRUCTION, tools=[search_docs])
    async with Runner(librarian, store=folder / "runs.db", host="local") as runner:
        result = await runner.run(question)
    print(f"\n{result.output}")


def understudy(messages: Sequence[Message]) -> Reply:
    if results := messages[-1].tool_results:
        return results[0].text.partition("\n\n---\n\n")[0]
    return call("search_docs", query=messages[-1].text)


if __name__ == "__main__":
    with choose_embedder() as embedder, TemporaryDirectory() as scratch:
        asyncio.run(answer(" ".join(sys.argv[1:]) or QUESTION, embedder, Path(scratch)))
