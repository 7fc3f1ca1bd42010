"""A command's input paths, which in a pipeline come from the stage before."""

import importlib
import select
import sys
from collections.abc import Sequence

from ctxrl.core.errors import UsageError

LONGEST_INPUT = 1 << 20
# What takes seconds to import. An optimiser brings in the second.
FOR_ACTING, FOR_TRAINING = ("torch",), ("torch", "torch._dynamo")


def expand_stdin(given: Sequence[str], meanwhile: Sequence[str] = ()) -> list[str]:
    """Replace `-` by the lines of standard input, importing the modules `meanwhile` while they are to come.

    Call it before loading a model: all stages of a pipeline start at once.
    """
    if "-" not in given:
        return list(given)
    for module in meanwhile:
        if sys.stdin and not select.select([sys.stdin], [], [], 0)[0]:
            importlib.import_module(module)
    content = sys.stdin.buffer.read(LONGEST_INPUT + 1) if sys.stdin else b""
    lines = [
        line.strip() for line in content.decode("utf-8-sig", "surrogateescape").split("\n") if line.strip()
    ]
    if not lines:
        raise UsageError(
            "standard input is empty, but '-' needs an artifact's path; did an earlier stage fail?"
        )
    if len(content) > LONGEST_INPUT or lines[0].startswith("{") or b"\0" in content:
        raise UsageError("standard input should hold an artifact's path; drop --json from the stage before")
    return [path for item in given for path in (lines if item == "-" else [item])]


def one_input(given: str, meanwhile: Sequence[str] = ()) -> str:
    paths = expand_stdin([given], meanwhile)
    if len(paths) > 1:
        raise UsageError(f"standard input holds {len(paths)} lines, but this command takes one path")
    return paths[0]
