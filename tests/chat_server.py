"""A loopback server that speaks the chat API, and misbehaves on request."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(content, finish_reason="stop", read=1000, written=10):
    choice = {
        "index": 0,
        "finish_reason": finish_reason,
        "message": {"role": "assistant", "content": content},
    }
    return 200, {"choices": [choice], "usage": {"prompt_tokens": read, "completion_tokens": written}}


def fault(status, message):
    return status, {"error": {"message": message}}


def silence():
    time.sleep(1)
    return fault(500, "too late")


def images(request):
    return [
        part["image_url"]["url"] for part in request["messages"][-1]["content"] if part["type"] == "image_url"
    ]


def text(request):
    return request["messages"][-1]["content"][-1]["text"]


@contextlib.contextmanager
def serving(answer, monkeypatch):
    """`answer(request)` gives a status and a body. Yields the list of requests received."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(request | {"authorization": self.headers["Authorization"]})
            status, body = answer(requests[-1])
            content = json.dumps(body).encode()
            with contextlib.suppress(ConnectionError):  # The client may have timed out.
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(content)))
                self.send_header("Retry-After-Ms", "10")
                self.end_headers()
                self.wfile.write(content)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        try:
            yield requests
        finally:
            server.shutdown()
