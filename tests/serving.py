"""Real servers on loopback: `ctxrl serve`, and one that behaves as openpi's does."""

import contextlib
import os
import subprocess
import threading

import numpy as np
from commands import CTXRL
from websockets.sync.server import serve

from ctxrl.backends.policies.openpi import wire


@contextlib.contextmanager
def ctxrl_serve(policy, *arguments, **variables):
    """The address that it prints."""
    command = [*CTXRL, "serve", str(policy), "--port", "0", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | variables, **pipes) as server:
        try:
            url = server.stdout.readline().strip()
            assert url.startswith("openpi://127.0.0.1:"), server.stderr.read()
            yield url
        finally:
            server.terminate()
        _, messages = server.communicate(timeout=20)
    assert server.returncode == 143, messages
    assert "Traceback" not in messages


@contextlib.contextmanager
def stock_server(misbehave=lambda connection, number: False):
    """Its address, and the requests that it got. Action `t` is the state's first seven numbers × t/10."""
    requests = []

    def converse(connection):
        connection.send(wire.pack({}))
        for frame in connection:
            requests.append(wire.unpack(frame))
            if misbehave(connection, len(requests)):
                return
            connection.send(
                wire.pack({"actions": np.outer(np.arange(10) / 10, requests[-1]["observation/state"][:7])})
            )

    with serve(converse, "127.0.0.1", 0, compression=None, max_size=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"openpi://127.0.0.1:{server.socket.getsockname()[1]}", requests
