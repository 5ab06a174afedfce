"""A scripted model behind OpenAI's chat completions API, on loopback."""

import json
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.processes import LOOPBACK


def complete(request: dict) -> dict:
    """Ask for a tool call per city in the question; once the results are in, answer."""
    last = request["messages"][-1]
    if last["role"] == "tool":
        message, finish_reason = {"content": "Take an umbrella."}, "stop"
    else:
        tool = request["tools"][0]["function"]["name"]
        calls = [
            {
                "id": f"call_{secrets.token_hex(12)}",
                "type": "function",
                "function": {"name": tool, "arguments": json.dumps({"city": city})},
            }
            for city in last["content"].split(" and ")
        ]
        message, finish_reason = {"content": None, "tool_calls": calls}, "tool_calls"
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request["model"],
        "choices": [
            {
                "index": 0,
                "message": {"role": "assistant", **message},
                "finish_reason": finish_reason,
            }
        ],
        "usage": {"prompt_tokens": 50, "completion_tokens": 10, "total_tokens": 60},
    }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body = json.dumps(complete(request)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def scripted_model() -> Iterator[str]:
    """Serve the model for the block, and yield its base URL."""
    with ThreadingHTTPServer((LOOPBACK, 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{LOOPBACK}:{server.server_port}/v1"
        finally:
            server.shutdown()
