"""Faults that reach the user as one line and an exit status."""

import difflib
from collections.abc import Iterable


class CtxrlError(Exception):
    """The work failed."""

    exit_status = 1


class UsageError(CtxrlError):
    """Bad usage, settings or input."""

    exit_status = 2


class BusyError(CtxrlError):
    """Something is held by another job; the same command may work later."""

    exit_status = 75


def missing_extra(library: str, extra: str) -> UsageError:
    return UsageError(f"{library} is not installed; in ctxrl's checkout, run: uv pip install '.[{extra}]'")


def nearest(given: str, choices: Iterable[str]) -> str:
    """The choice that looks most like `given`."""
    matcher = difflib.SequenceMatcher(b=given.lower(), autojunk=False)

    def likeness(choice: str) -> tuple[bool, float]:
        matcher.set_seq1(choice.lower())
        return len(given) > 3 and given.lower() in choice.lower(), matcher.ratio()

    return max(choices, key=likeness)


def unknown(what: str, given: str, choices: Iterable[str]) -> UsageError:
    given = given[:200]  # Matching is quadratic, and no real name is longer.
    return UsageError(f"unknown {what} {given!r}; the nearest is {nearest(given, choices)!r}")
