"""General English for manipulation: other ways to say an instruction, and what two sayings share."""

import re
from collections.abc import Iterator, Sequence

# Each row says one thing in several ways. `{}` is the thing acted on, with any words after it.
PARAPHRASES = {
    "close": ("close {}", "shut {}", "push {} closed", "push {} shut", "push {} in", "slide {} in"),
    "open": ("open {}", "pull {} open", "pull {} out", "slide {} out"),
    "start": ("turn on {}", "switch on {}", "turn {} on", "twist {} on"),
    "stop": ("turn off {}", "switch off {}", "turn {} off", "twist {} off"),
    "take": ("pick up {}", "pick {}", "grab {}", "grasp {}", "lift {}", "take {}"),
    "put": ("put {}", "place {}", "move {}", "set {}"),
    "push": ("push {}", "slide {}", "nudge {}"),
}
FILLERS = frozenset({"a", "an", "the", "it", "of", "to", "and", "then", "both", "them"})
# "and" joins clauses only before a verb: it also stands in names, as in "salt and pepper".
_VERBS = sorted({form.split()[0] for forms in PARAPHRASES.values() for form in forms})
_BETWEEN_CLAUSES = re.compile(rf",? (?:and then|and|then) (?=(?:{'|'.join(_VERBS)})\b)")
_FORMS = sorted(
    ((form, meaning) for meaning, forms in PARAPHRASES.items() for form in forms),
    key=lambda pair: -len(pair[0]),
)
_PATTERNS = [(re.compile(form.format("(.+)")), meaning) for form, meaning in _FORMS]
_THING = re.compile(
    r"\bthe (?:(?!(?:on|in|into|to|of|at|from|under|next|between|out|off|open|shut|closed)\b)\w+ ?)+"
)


def clauses(prompt: str) -> list[str]:
    return _BETWEEN_CLAUSES.split(prompt)


def _parse(clause: str) -> tuple[str, str]:
    """The meaning of a clause's verb, or "" if unknown, and the rest."""
    for pattern, meaning in _PATTERNS:
        if match := pattern.fullmatch(clause):
            return meaning, match[1]
    return "", clause


def concepts(prompt: str) -> tuple[frozenset[str], frozenset[str]]:
    """What is done, and the words for what it is done to."""
    parsed = [_parse(clause) for clause in clauses(prompt.lower())]
    words = {word for _, rest in parsed for word in re.findall(r"\w+", rest)}
    return frozenset(meaning for meaning, _ in parsed if meaning), frozenset(words - FILLERS)


def variations(prompt: str, nouns: Sequence[str]) -> Iterator[str]:
    """Prompts one edit away: one clause alone, another verb, another noun, or fewer qualifiers."""
    parts = clauses(prompt)
    for number, clause in enumerate(parts):
        meaning, rest = _parse(clause)
        edits = [form.format(rest) for form in PARAPHRASES.get(meaning, ())]
        for thing in _THING.finditer(clause):
            before, after = clause[: thing.start()], clause[thing.start() + len(thing[0].rstrip()) :]
            if before.endswith(" of "):  # An owner can be left out, but another one would make no sense.
                edits.append(before.removesuffix(" of ") + after)
            elif not after.startswith(" of "):
                edits += [f"{before}the {noun}{after}" for noun in nouns if noun not in before + after]
        yield clause
        yield from (" and ".join([*parts[:number], edit, *parts[number + 1 :]]) for edit in edits)
