"""An agent answers a question from Greenroom's own docs.

    python examples/ask_the_docs.py "What happens if a tool crashes halfway through?"

It needs greenroom[retrieval]. OPENAI_MODEL and OPENAI_EMBEDDING_MODEL choose real models, at OPENAI_BASE_URL
with OPENAI_API_KEY. A scripted server stands in for either one that is not set.
"""

import asyncio
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from greenroom import Agent, Chain, Message, OpenAIChat, OpenAIEmbedder, Runner, tool
from greenroom.cli.wording import harmless
from greenroom.components.retrieval import FolderLoader, SQLiteIndex, TextSplitter
from greenroom.testing import Reply, ScriptedServer, call

DOCS = Path(__file__).resolve().parent.parent / "docs"
QUESTION = "What happens to a tool call whose outcome is lost in a crash?"
INSTRUCTION = "Search the docs, and answer only from what you find. Name the pages that you used."


async def answer(question: str, model: OpenAIChat, embedder: OpenAIEmbedder, folder: Path) -> None:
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

    librarian = Agent("librarian", model, instruction=INSTRUCTION, tools=[search_docs])
    async with Runner(librarian, store=folder / "runs.db", host="local") as runner:
        result = await runner.run(question)
    print(f"\n{harmless(result.output)}")


def understudy(messages: Sequence[Message]) -> Reply:
    if results := messages[-1].tool_results:
        return results[0].text.partition("\n\n---\n\n")[0]
    return call("search_docs", query=messages[-1].text)


def choose_models(stand_in: str) -> tuple[OpenAIChat, OpenAIEmbedder]:
    chat, embedding = os.environ.get("OPENAI_MODEL"), os.environ.get("OPENAI_EMBEDDING_MODEL")
    if not chat:
        print("OPENAI_MODEL is not set, so a scripted stand-in searches once and quotes the best passage.")
    if not embedding:
        print("OPENAI_EMBEDDING_MODEL is not set, so a scripted stand-in matches words, not meaning.")
    return (
        OpenAIChat(chat) if chat else OpenAIChat("scripted", base_url=stand_in),
        OpenAIEmbedder(embedding) if embedding else OpenAIEmbedder("scripted", base_url=stand_in),
    )


if __name__ == "__main__":
    with ScriptedServer(understudy) as server, TemporaryDirectory() as scratch:
        asyncio.run(answer(" ".join(sys.argv[1:]) or QUESTION, *choose_models(server.url), Path(scratch)))
