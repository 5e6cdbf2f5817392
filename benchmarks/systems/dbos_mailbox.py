"""Messages a second through DBOS's `send` and `recv`. It takes a URL, a count of workflows, and messages for each.

It tries both the plain and the async calls, with a connection for each sender and receiver, and prints the better.
"""

import asyncio
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from dbos import DBOS


@DBOS.workflow()
def take_all(count: int) -> int:
    return sum(DBOS.recv("n") for _ in range(count))


@DBOS.workflow()
async def take_all_async(count: int) -> int:
    return sum([await DBOS.recv_async("n") for _ in range(count)])


def with_threads(mailboxes: int, count: int) -> float:
    def fill(workflow_id: str) -> None:
        for _ in range(count):
            DBOS.send(workflow_id, 1, "n")

    handles = [DBOS.start_workflow(take_all, count) for _ in range(mailboxes)]
    began = time.perf_counter()
    with ThreadPoolExecutor(mailboxes) as senders:
        list(senders.map(fill, [each.workflow_id for each in handles]))
    assert [each.get_result() for each in handles] == [count] * mailboxes
    return mailboxes * count / (time.perf_counter() - began)


async def with_tasks(mailboxes: int, count: int) -> float:
    async def fill(workflow_id: str) -> None:
        for _ in range(count):
            await DBOS.send_async(workflow_id, 1, "n")

    handles = [await DBOS.start_workflow_async(take_all_async, count) for _ in range(mailboxes)]
    began = time.perf_counter()
    await asyncio.gather(*(fill(each.workflow_id) for each in handles))
    assert [await each.get_result() for each in handles] == [count] * mailboxes
    return mailboxes * count / (time.perf_counter() - began)


def main(url: str, mailboxes: int, count: int) -> None:
    pool = max(20, 2 * mailboxes + 5)
    DBOS(config={"name": "mailbox", "system_database_url": url, "sys_db_pool_size": pool, "log_level": "ERROR"})
    DBOS.launch()
    try:
        with_threads(mailboxes, 10)
        print(max(with_threads(mailboxes, count), asyncio.run(with_tasks(mailboxes, count))))
    finally:
        DBOS.destroy()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
