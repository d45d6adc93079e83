"""Tokens, and an open event stream, for the end-to-end tests."""

import http.client
import json
import re
import socket
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit

import jwt

from tests.harness import ROOT, Mcp

SECRET = "3f9c1b7e5a2d48c6b0e19f7a6d5c4b3a"


def token(sub="ann", ttl=600, secret=SECRET, **claims):
    return jwt.encode({"sub": sub, "exp": time.time() + ttl} | claims, secret, "HS256")


def client(tree, bearer, path="", **options):
    return Mcp(tree.url + path, {"Authorization": f"Bearer {bearer}"}, **options)


def knock(tree, bearer):
    """The HTTP response to a first request with this token."""
    return client(tree, bearer, version="2026-07-28").post("tools/list")


def example(page, language, number=0):
    """A code block of the manual."""
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)[number]


class Stream:
    """A session's GET stream, read in a thread."""

    def __init__(self, mcp):
        if not mcp.initialized:
            mcp.initialize()
        url = urlsplit(mcp.url)
        connection = http.client.HTTPConnection(url.netloc, timeout=60)
        ours = {"Accept": "text/event-stream", "Mcp-Session-Id": mcp.session}
        connection.request("GET", url.path, headers=mcp.headers | ours)
        self._socket = connection.sock
        self._reply = connection.getresponse()
        assert self._reply.status == 200, self._reply.read()
        self.messages, self.ended = [], threading.Event()
        threading.Thread(target=self._read, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def methods(self):
        return [message.get("method") for message in self.messages]

    def _read(self):
        with self._reply, suppress(http.client.HTTPException, ConnectionError):
            for line in self._reply:
                if line.startswith(b"data:") and line[5:].strip():
                    self.messages.append(json.loads(line[5:]))
        self.ended.set()
