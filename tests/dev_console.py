"""A client of `greenroom dev`, which signs in with the link that the command printed."""

import json
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener


def save(path, text):
    """As editors do, so that one save is one change."""
    Path(f"{path}~").write_text(text)
    Path(f"{path}~").replace(path)


class DevConsole:
    def __init__(self, link):
        self.url, self.key = link.strip().split("#token=")

    def request(self, path, body=None, key=None):
        """The status and the text of the reply."""
        headers = {"Authorization": f"Bearer {key or self.key}", "Content-Type": "application/json"}
        request = Request(self.url + path, None if body is None else json.dumps(body).encode(), headers)
        try:
            reply = build_opener(ProxyHandler({})).open(request, timeout=120)
        except HTTPError as error:
            reply = error
        with reply:
            return reply.status, reply.read().decode()

    def _settled(self, path, body):
        status, text = self.request(path, body)
        assert status == 200, text
        return json.loads(text)

    def run(self, text):
        return self._settled("api/runs?wait=100", {"input": text})

    def approve(self, paused):
        answers = {each["id"]: {"kind": "approve"} for each in paused["interrupts"]}
        return self._settled(f"api/runs/{paused['run_id']}/answers?wait=100", {"answers": answers})
