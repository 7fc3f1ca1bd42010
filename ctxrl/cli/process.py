"""Making this process fit to run unattended."""

import os
import signal
import sys
import threading
from typing import Any

from ctxrl.core.utils.cpus import limit_threads

STANDARD_ERROR = 2


def prepare_process() -> None:
    # A stream that was closed would pass its number to the next file or socket, and on to a worker.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= STANDARD_ERROR:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    limit_threads()
    # Left alone, SIGTERM would skip every `finally`.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    sys.unraisablehook = _insist_on_stopping


def _insist_on_stopping(dropped: Any) -> None:
    """Python drops an exception that is raised in a finaliser, and a signal can land in one."""
    number = {SystemExit: signal.SIGTERM, KeyboardInterrupt: signal.SIGINT}.get(dropped.exc_type)
    if number:
        threading.Timer(0.05, os.kill, (os.getpid(), number)).start()
    else:
        sys.__unraisablehook__(dropped)
