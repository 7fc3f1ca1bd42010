"""Two runs on the same start states, and what the pairs of outcomes say."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from scipy.special import bdtr

from ctxrl.core.episode import Summary
from ctxrl.core.evaluation import score, start_of, wilson_interval

Pair = tuple[Summary, Summary]


def pair_up(first: Sequence[Summary], second: Sequence[Summary]) -> list[Pair]:
    """The episodes that have a success or a failure in both runs."""
    partners = {(b.task, b.index): b for b in second if b.labelled}
    return [(a, b) for a in first if a.labelled and (b := partners.get((a.task, a.index)))]


def compare_by_task(pairs: Sequence[Pair]) -> dict[str, Any]:
    by_task = defaultdict(list)
    for pair in pairs:
        by_task[pair[0].task].append(pair)
    return _compare(pairs) | {"per_task": {task: _compare(group) for task, group in by_task.items()}}


def _compare(pairs: Sequence[Pair]) -> dict[str, Any]:
    """Pairs that share a start state are one: by their shares in the interval, their sum in the test."""
    counts, leads = Counter((a.success, b.success) for a, b in pairs), Counter[tuple[str, int]]()
    for a, b in pairs:
        leads[start_of(a)] += b.success - a.success
    only_a, only_b = counts[True, False], counts[False, True]
    cells = (counts[True, True], only_a, only_b, counts[False, False])
    return {
        "pairs": len(pairs),
        "start_states": len(leads),
        "a": score([a for a, _ in pairs]),
        "b": score([b for _, b in pairs]),
        "only_a": only_a,
        "only_b": only_b,
        "difference": (only_b - only_a) / len(pairs),
        "ci95": list(paired_interval(*(cell * len(leads) / len(pairs) for cell in cells))),
        "p_value": mcnemar(
            sum(lead < 0 for lead in leads.values()), sum(lead > 0 for lead in leads.values())
        ),
    }


def paired_interval(both: float, only_a: float, only_b: float, neither: float) -> tuple[float, float]:
    """95% limits for B's rate minus A's: Newcombe (1998), Statistics in Medicine 17:2635, method 10."""
    pairs, wins_a, wins_b = both + only_a + only_b + neither, both + only_a, both + only_b
    agreement = both * neither - only_a * only_b
    if agreement > 0:
        agreement = max(agreement - pairs / 2, 0)
    margins = wins_a * (only_b + neither) * wins_b * (only_a + neither)
    return _difference(wins_a, pairs, wins_b, pairs, agreement / math.sqrt(margins) if margins else 0)


def unpaired_interval(wins_a: int, episodes_a: int, wins_b: int, episodes_b: int) -> tuple[float, float]:
    """The same for runs on different start states: Newcombe (1998), 17:873, method 10."""
    return _difference(wins_a, episodes_a, wins_b, episodes_b, correlation=0)


def _difference(
    wins_a: float, episodes_a: float, wins_b: float, episodes_b: float, correlation: float
) -> tuple[float, float]:
    def margin(a: float, b: float) -> float:
        return math.sqrt(a**2 - 2 * correlation * a * b + b**2)

    rate_a, (low_a, high_a) = wins_a / episodes_a, wilson_interval(wins_a, episodes_a)
    rate_b, (low_b, high_b) = wins_b / episodes_b, wilson_interval(wins_b, episodes_b)
    return (
        rate_b - rate_a - margin(high_a - rate_a, rate_b - low_b),
        rate_b - rate_a + margin(rate_a - low_a, high_b - rate_b),
    )


def mcnemar(only_a: int, only_b: int) -> float:
    """The exact two-sided test: were A and B alike, each pair that differs would be a fair coin's toss."""
    return min(1.0, 2 * float(bdtr(min(only_a, only_b), only_a + only_b, 0.5)))
