"""What may follow `python:` and `lerobot:`."""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from ctxrl.backends import hub
from ctxrl.backends.policies.specs import join_spec, split_spec
from ctxrl.backends.robots.widowx.config import Convention
from ctxrl.core.errors import UsageError
from ctxrl.core.protocols import ObsMode
from ctxrl.core.settings import Settings

PYTHON, LEROBOT = PREFIXES = "python:", "lerobot:"
OBJECT = "<object>"  # In place of a file, for what a Python caller passed.

objects: dict[str, Any] = {}


class Options(Settings):
    python: str | None = None  # The interpreter.
    path: str | None = None  # A folder in which to look for the module first.
    convention: Convention | None = None
    obs: ObsMode | None = None
    image_size: int | None = Field(default=None, ge=16, le=1024)
    sha256: str | None = None  # Of the file, as an artifact recorded it.


@dataclass(frozen=True)
class Spec:
    """With every path absolute, so that it names the same code from any directory."""

    prefix: str
    source: str  # A file, a module or a checkpoint.
    name: str  # Of the class or the factory. A checkpoint has none.
    options: Options

    @classmethod
    def parse(cls, text: str) -> Self:
        whole, options = split_spec(text, Options)
        prefix = next(prefix for prefix in PREFIXES if whole.startswith(prefix))
        source, _, name = whole.removeprefix(prefix).rpartition(":")
        python, path = (given and _absolute(given) for given in (options.python, options.path))
        if prefix == LEROBOT:
            if whole == prefix:
                raise UsageError("name a checkpoint, as in lerobot:PATH or lerobot:HUB_ID")
            source, name = hub.absolute(whole.removeprefix(prefix)), ""
            python = python or _lerobots_interpreter()
        elif not (source and name):
            raise UsageError(f"{whole} lacks a name; write python:FILE.py:CLASS or python:MODULE:CLASS")
        elif source.endswith(".py") or "/" in source:
            source = _absolute(source)
        elif not path and any(Path(source.partition(".")[0] + end).exists() for end in ("", ".py")):
            path = str(Path.cwd())
        if options.path and (prefix == LEROBOT or Path(source).is_absolute()):
            raise UsageError("the policy option path has no effect without a module")
        return cls(prefix, source, name, options.model_copy(update={"python": python, "path": path}))

    def __str__(self) -> str:
        return join_spec(self.prefix + ":".join(filter(None, (self.source, self.name))), self.options)

    @property
    def code(self) -> str:
        """Only the parts that decide what runs."""
        return str(self.replacing(Options(python=self.options.python, path=self.options.path)))

    @property
    def interpreter(self) -> str:
        return self.options.python or sys.executable

    def replacing(self, options: Options) -> Self:
        return type(self)(self.prefix, self.source, self.name, options)

    def updated(self, **options: Any) -> Self:
        return self.replacing(self.options.model_copy(update=options))


def spec_of(policy: Any) -> str:
    """For an object or a class that a Python caller passed. Only this process can resolve it."""
    if not (names := [name for name, known in objects.items() if known is policy]):
        kind = policy if isinstance(policy, type) else type(policy)
        names = [f"{kind.__name__}-{len(objects) + 1}"]
        objects[names[0]] = policy
    return f"{PYTHON}{OBJECT}:{names[0]}"


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())  # An environment's interpreter is a link, which must stay.


def _lerobots_interpreter() -> str:
    if not (program := shutil.which("lerobot-train")):
        raise UsageError(
            "LeRobot needs an environment of its own; "
            "add ?python=ITS/bin/python to the policy, or put its programs on PATH"
        )
    return str(Path(program).resolve().with_name("python"))
