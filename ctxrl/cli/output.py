"""Results go to standard output, and everything else to standard error."""

import json
import logging
import sys
from collections.abc import Callable, Sequence
from typing import Any, TextIO

from ctxrl.core.errors import CtxrlError


class ShortfallError(CtxrlError):
    """The work is done, and its result is below what was asked for."""

    exit_status = 3


def as_text(line: str) -> str:
    """Control characters spelled out, so that a prompt or a path cannot steer the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in line)


class StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a progress bar stands in for sys.stderr while it runs.
        print(as_text(record.getMessage()), file=sys.stderr, flush=True)


def path_only(result: dict[str, Any]) -> str:
    return result["path"]


def print_result(
    result: dict[str, Any], show: Callable[[dict[str, Any]], str], as_json: bool, to: TextIO, counts: bool
) -> None:
    print(json.dumps(result) if as_json else show(result), file=to, flush=True)
    if result.get("errors") and counts:
        raise CtxrlError(
            f"{result['errors']} episodes ended in error, and count as neither success nor failure"
        )
    if result.get("passed") is False:
        raise ShortfallError(f"{result['successes']} of {result['episodes']} is below --min-success")
    if result.get("faults"):
        raise CtxrlError(f"{result['faults']} of the checks found a fault")


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def score_cells(scored: dict[str, Any]) -> list[str]:
    """The success rate, the counts and the interval of an evaluation."""
    rate, (low, high) = scored["success_rate"], scored["ci95"]
    counts = f"{scored['successes']}/{scored['episodes']}"
    return ["-" if rate is None else f"{rate:.0%}", counts, f"{low:.0%} to {high:.0%}"]
