"""Messages and progress on standard error: a bar on a terminal, and plain lines off one."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 10

Update = Callable[[int, str], None]  # How much is done, and a note on how it is going.


def as_text(line: str) -> str:
    """Control characters spelled out, so that a prompt or a path cannot steer the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in line)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a progress bar stands in for sys.stderr while it runs.
        print(as_text(record.getMessage()), file=sys.stderr, flush=True)


def log_to_stderr() -> None:
    logger = logging.getLogger("ctxrl")
    logger.addHandler(_StderrHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False


def progress(label: str, total: int) -> contextlib.AbstractContextManager[Update]:
    return _bar(label, total) if sys.stderr.isatty() else _lines(label, total)


@contextlib.contextmanager
def _lines(label: str, total: int) -> Iterator[Update]:
    printed_at, unprinted = time.monotonic(), ""

    def update(done: int, note: str) -> None:
        nonlocal printed_at, unprinted
        unprinted = f"{label}: {done}/{total} {note}".rstrip()
        if time.monotonic() - printed_at >= SECONDS_BETWEEN_LINES:
            log.info("%s", unprinted)
            printed_at, unprinted = time.monotonic(), ""

    yield update
    if unprinted:
        log.info("%s", unprinted)


@contextlib.contextmanager
def _bar(label: str, total: int) -> Iterator[Update]:
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn(label, markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        bars.TextColumn("{task.description}", markup=False),
    )
    console = Console(stderr=True)
    with bars.Progress(*columns, console=console, redirect_stdout=False, refresh_per_second=4) as display:
        bar = display.add_task("", total=total)
        yield lambda done, note: display.update(bar, completed=done, description=note)
