"""What may follow `pi05:`."""

import os
import re
from pathlib import Path
from typing import Literal

from pydantic import Field

from ctxrl.backends.hub import pinned
from ctxrl.backends.policies.specs import join_spec, split_spec
from ctxrl.backends.robots.widowx.config import Convention
from ctxrl.core.errors import UsageError
from ctxrl.core.settings import Settings

PromptFormat = Literal["task", "state", "padded_state"]
Normalisation = Literal["quantile", "mean_std", "min_max"]

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?")


class Options(Settings):
    preset: str | None = None
    tokenizer: str | None = None
    stats: str | None = None
    convention: Convention | None = None  # Of its actions, if not LIBERO's.
    # These override the checkpoint and the preset.
    prompt: PromptFormat | None = None
    normalisation: Normalisation | None = None
    horizon: int | None = Field(default=None, ge=1, le=1000)
    replan: int | None = Field(default=None, ge=1, le=1000)
    steps: int | None = Field(default=None, ge=1, le=100)
    mirror: bool | None = None
    relative: bool | None = None
    # How it runs and learns.
    train: Literal["expert", "full"] = "expert"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    cache_gb: float = Field(default=2, ge=0, le=10_000)


def parse(spec: str) -> tuple[str, Options]:
    """The checkpoint and the options, with every path made absolute."""
    name, options = split_spec(spec, Options)
    source = name.partition(":")[2]
    if not source:
        raise UsageError("name a checkpoint, as in pi05:PATH or pi05:HUB_ID")
    paths = {key: _absolute(path) for key in ("tokenizer", "stats") if (path := getattr(options, key))}
    return _absolute(source), options.model_copy(update=paths)


def at_commits(source: str, options: Options) -> tuple[str, Options]:
    """With each Hub name pinned to the commit that the cache holds."""
    names = {key: pinned(name) for key in ("tokenizer", "stats") if (name := getattr(options, key))}
    return pinned(source), options.model_copy(update=names)


def canonical(source: str, options: Options) -> str:
    return join_spec(f"pi05:{source}", options)


def _absolute(source: str) -> str:
    """A name is on the Hub only if it could not be a path from here."""
    if "://" in source or (HUB_ID.fullmatch(source) and not Path(source).exists() and not _in_folder(source)):
        return source
    return os.path.normpath(Path(source).expanduser().absolute())  # Links keep their names.


def _in_folder(source: str) -> bool:
    # A clone of LeRobot or RLinf here must not hide the Hub's organisation of that name.
    first = source.partition("/")[0]
    return first not in ("lerobot", "RLinf", "google") and Path(first).is_dir()
