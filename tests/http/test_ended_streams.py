"""A connection outlives its stream, and behind a proxy its next request is someone else's."""

import http.client
import json
import time

import jwt

from tests.harness import Mcp, Tree, eventually
from tests.http.parts import FILES, record, rpc

SECRET = "0123456789abcdef" * 2


def bearer(name, seconds=600):
    token = jwt.encode({"sub": name, "exp": time.time() + seconds}, SECRET)
    return {"Authorization": f"Bearer {token}"}


def test_a_reply_for_an_ended_stream_does_not_reach_the_connection_s_next_request(tmp_path):
    config = f'mqtt_address = null\njwt_secret = "{SECRET}"'
    with Tree(tmp_path, config, FILES) as tree:
        bob = Mcp(tree.url, bearer("bob"))
        eventually(lambda: record(bob))
        shared = http.client.HTTPConnection("127.0.0.1", tree.http_port, timeout=30)
        shared.request("GET", tree.settings.sse_path, None, bearer("ann", 1.5))
        stream = shared.getresponse()
        path = [stream.readline() for _ in range(2)][1].removeprefix(b"data: ").strip().decode()

        def wait(tag, seconds):
            arguments = {"tag": tag, "seconds": seconds}
            return rpc("tools/call", {"name": "probe__wait", "arguments": arguments})

        ann = Mcp(f"{tree.base}/{path}", bearer("ann"))
        assert ann.http("POST", wait("for-ann", 3)).status == 202
        stream.read()  # Until the token expires.
        shared.request("POST", "/mcp", json.dumps(wait("for-bob", 3)), bearer("bob"))
        body = shared.getresponse().read()
        assert b"for-bob" in body and b"for-ann" not in body
