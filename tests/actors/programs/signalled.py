"""Gets SIGTERM at every stage of a private Ray's life, then checks that Ray leaves the signal free for a Runner."""

import asyncio
import os
import random
import signal
import threading

from greenroom import Agent, Runner
from greenroom.testing import ScriptedModel

closed = threading.Event()


def keep_signalling():
    delays = random.Random(1)
    while not closed.wait(delays.uniform(0, 0.1)):
        os.kill(os.getpid(), signal.SIGTERM)


async def greet():
    async with Runner(Agent("lead", ScriptedModel("Hello."))) as runner:
        assert (await runner.run("Hi")).output == "Hello."


if __name__ == "__main__":
    signals = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    (sender := threading.Thread(target=keep_signalling, daemon=True)).start()
    asyncio.run(greet())
    closed.set()
    sender.join()
    assert signals

    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    asyncio.run(greet())
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
