"""Getting an answer out of what a language model really sends."""

import contextlib
import json
import re
from collections.abc import Iterable
from typing import Any

LONGEST_REPLY = 100_000  # Characters, after any thinking.
MOST_OPENINGS = 200
LONGEST_PROPOSAL = 200
LONGEST_SUMMARY = 400


class BadReplyError(Exception):
    """Its text says what was wrong, for the model and for the user."""


def extract(text: str, key: str) -> Any:
    """The value of `key` in the last JSON object that has it, whatever surrounds that object."""
    answer = text.rpartition("</think>")[2].partition("<think>")[0]  # Some models send only the closing tag.
    if len(answer) > LONGEST_REPLY:
        raise BadReplyError("it was far too long")
    decoder, end, values = json.JSONDecoder(strict=False), 0, []
    for opening in list(re.finditer(r'\{\s*"', answer))[-MOST_OPENINGS:]:
        if opening.start() >= end:  # Not nested in the object before.
            with contextlib.suppress(ValueError, RecursionError, KeyError):
                found, end = decoder.raw_decode(answer, opening.start())
                values.append(found[key])
    # A small model often writes a whole value, and then spoils the object around it.
    for opening in [] if values else list(re.finditer(rf'"{key}"\s*:\s*', answer))[-MOST_OPENINGS:]:
        with contextlib.suppress(ValueError, RecursionError):
            values.append(decoder.raw_decode(answer, opening.end())[0])
    if values:
        return values[-1]
    raise BadReplyError(f'it held no JSON object with the key "{key}"')


def _one_line(text: str) -> str:
    return " ".join("".join(letter for letter in text if letter.isprintable() or letter.isspace()).split())


def clean_summary(value: Any) -> str:
    if not isinstance(value, str) or not _one_line(value):
        raise BadReplyError('"summary" was not a sentence')
    return _one_line(value)[:LONGEST_SUMMARY]


def clean_verdict(value: Any) -> bool:
    if not isinstance(value, bool):
        raise BadReplyError('"success" was neither true nor false')
    return value


def clean_progress(value: Any, count: int) -> list[float]:
    numbers = isinstance(value, list) and all(
        type(item) in (int, float) and 0 <= item <= 100 for item in value
    )
    if not numbers or len(value) != count:
        raise BadReplyError(f'"progress" was not a list of {count} numbers from 0 to 100')
    return [item / 100 for item in value]


def clean_proposals(value: Any, tried: Iterable[str], count: int) -> list[str]:
    def gist(prompt: str) -> str:
        return prompt.casefold().rstrip(".! ")

    if not isinstance(value, list):
        raise BadReplyError('"new_prompts" was not a list')
    seen, fresh = {"", *map(gist, tried)}, []
    # A leading # or [ would read as a comment or a heading in the pool file.
    for prompt in (_one_line(item).lstrip("#[ ") for item in value if isinstance(item, str)):
        if gist(prompt) not in seen and len(prompt) <= LONGEST_PROPOSAL:
            seen.add(gist(prompt))
            fresh.append(prompt)
    if not fresh:
        raise BadReplyError(f"every prompt was empty, already tried, or over {LONGEST_PROPOSAL} characters")
    return fresh[:count]
