"""What a task's BDDL file says."""

import functools
import re
from dataclasses import dataclass
from typing import Any

from ctxrl.core.errors import UsageError

SECTIONS = (":language", ":regions", ":fixtures", ":objects", ":init", ":goal")

Predicate = tuple[str, ...]


@dataclass(frozen=True)
class Problem:
    text: str
    language: str  # With its capitals, which RLinf sends for LIBERO-PRO.
    categories: dict[str, str]  # Of each object and fixture.
    objects: frozenset[str]  # Those that can be moved.
    regions: dict[str, str]  # The object or fixture that each region lies on.
    placements: str  # The regions in full.
    initial: tuple[Predicate, ...]
    goal: tuple[Predicate, ...]


@functools.cache
def parse(text: str, file: str) -> Problem:
    from bddl.parsing import scan_tokens

    try:
        sections = {section[0]: section[1:] for section in scan_tokens(string=text)[1:]}
        if missing := [name for name in SECTIONS if not sections.get(name)]:
            raise ValueError(f"it has no {missing[0]} section")
        problem = _problem(text, sections)
        known = problem.categories.keys() | problem.regions.keys()
        if strangers := [name for each in problem.goal for name in each[1:] if name not in known]:
            raise ValueError(f"its goal names {strangers[0]}, which is neither an object nor a region")
    except Exception as error:  # The scanner raises plain exceptions, and a wrong nesting any kind.
        raise UsageError(f"{file} is not a LIBERO task: {str(error).lower()}") from error
    return problem


def _problem(text: str, sections: dict[str, Any]) -> Problem:
    if sections[":goal"][0][0] != "and":
        raise ValueError("its goal must be written as (and (...) (...)), even with one part")
    declarations = " ".join(sections[":fixtures"] + sections[":objects"])
    owners = [
        (region[0], {part[0]: part[1] for part in region[1:]}[":target"]) for region in sections[":regions"]
    ]
    language = re.findall(r"\(\s*:language([^)]*)", re.sub(";.*", "", text), re.IGNORECASE)[0]
    return Problem(
        text=text,
        language=" ".join(language.split()),
        categories={
            name: category
            for names, category in re.findall(r"(.+?) - (\S+)", declarations)
            for name in names.split()
        },
        objects=frozenset(" ".join(re.findall(r"(.+?) - \S+", " ".join(sections[":objects"]))).split()),
        regions={f"{owner}_{region}": owner for region, owner in owners},
        placements=str(sections[":regions"]),
        initial=tuple(map(tuple, sections[":init"])),
        goal=tuple(map(tuple, sections[":goal"][0][1:])),
    )
