"""Firefox, driven over WebDriver BiDi. Playwright drives only builds that are newer than Debian's."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager
from itertools import count

import aiohttp

from support import until

# WebDriver's codes for keys.
TAB, ENTER, SHIFT, UP = "\ue004", "\ue007", "\ue008", "\ue013"


class Tab:
    """`faults` has the page's uncaught errors."""

    def __init__(self, connection):
        self._connection, self._ids, self._context, self.faults = connection, count(), None, []

    async def send(self, method, **params):
        await self._connection.send_json({"id": next(self._ids), "method": method, "params": params})
        while (reply := await self._connection.receive_json())["type"] == "event":
            if reply["params"]["type"] == "javascript":
                self.faults.append(reply["params"]["text"])
        assert reply["type"] == "success", reply
        return reply["result"]

    async def open(self, url, width=1280):
        if self._context:
            await self.send("browsingContext.close", context=self._context)
        self._context = (await self.send("browsingContext.create", type="tab"))["context"]
        await self.send("browsingContext.setViewport", context=self._context, viewport={"width": width, "height": 800})
        await self.send("browsingContext.navigate", context=self._context, url=url, wait="complete")

    async def evaluate(self, expression):
        target, expression = {"context": self._context}, f"JSON.stringify(({expression}) ?? null)"
        reply = await self.send("script.evaluate", expression=expression, target=target, awaitPromise=False)
        assert reply["type"] == "success", reply
        return json.loads(reply["result"]["value"])

    async def shows(self, selector, text):
        """Wait for an element with this text in it."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})].filter((each) => each.checkVisibility())"
        await until(lambda: self.evaluate(f"{found}.some((each) => each.textContent.includes({json.dumps(text)}))"))

    async def type(self, keys, holding=""):
        strokes = [(kind, key) for key in keys for kind in ("keyDown", "keyUp")]
        strokes = [("keyDown", holding), *strokes, ("keyUp", holding)] if holding else strokes
        keyboard = {"type": "key", "id": "keyboard", "actions": [{"type": kind, "value": key} for kind, key in strokes]}
        await self.send("input.performActions", context=self._context, actions=[keyboard])

    async def tab_to(self, selector, text, backwards=False):
        await self.shows(selector, text)
        focus = "document.activeElement"
        arrived = f"{focus}.matches({json.dumps(selector)}) && {focus}.textContent.includes({json.dumps(text)})"
        for _ in range(40):
            if await self.evaluate(arrived):
                return
            await self.type(TAB, SHIFT if backwards else "")
        raise AssertionError(f"Tab does not reach {selector} {text}")


@asynccontextmanager
async def firefox(program, profile):
    """Firefox calls home in many ways. All but loopback goes to a proxy, which is a port of ours that refuses."""
    with socket.socket() as dead_end:
        dead_end.bind(("127.0.0.1", 0))
        preferences = {
            "network.proxy.type": 1,
            "network.proxy.failover_direct": False,
            "network.proxy.allow_bypass": False,
            "network.dns.disabled": True,
            "network.connectivity-service.enabled": False,
        }
        for scheme in "http", "ssl":
            preferences[f"network.proxy.{scheme}"], preferences[f"network.proxy.{scheme}_port"] = dead_end.getsockname()
        lines = (f'user_pref("{name}", {json.dumps(value)});\n' for name, value in preferences.items())
        (profile / "user.js").write_text("".join(lines))
        options = "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port", "0"
        process = await asyncio.create_subprocess_exec(program, *options, env={"HOME": str(profile)})
        try:
            announced = profile / "WebDriverBiDiServer.json"
            address = json.loads(await until(lambda: announced.exists() and announced.read_text(), seconds=120))
            url = f"ws://{address['ws_host']}:{address['ws_port']}/session"
            async with aiohttp.ClientSession() as client, client.ws_connect(url) as connection:
                tab = Tab(connection)
                await tab.send("session.new", capabilities={})
                await tab.send("session.subscribe", events=["log.entryAdded"])
                yield tab
        finally:
            process.terminate()
            await process.wait()
