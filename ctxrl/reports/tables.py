"""Tables of plain text."""

from collections.abc import Sequence
from typing import Any


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def score_cells(scored: dict[str, Any]) -> list[str]:
    """The success rate, the counts and the interval of an evaluation."""
    rate, (low, high) = scored["success_rate"], scored["ci95"]
    counts = f"{scored['successes']}/{scored['episodes']}"
    return ["-" if rate is None else f"{rate:.0%}", counts, f"{low:.0%} to {high:.0%}"]
