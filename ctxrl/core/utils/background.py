"""Running a slow call beside the rollouts."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


def in_background[Result](function: Callable[..., Result], *arguments: object) -> Future[Result]:
    """On a daemon thread: an executor's would keep Ctrl-C waiting for a silent server."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
