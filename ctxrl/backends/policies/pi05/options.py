"""What may follow `pi05:`."""

from typing import Literal

from pydantic import Field

from ctxrl.backends.hub import absolute, pinned
from ctxrl.backends.policies.specs import join_spec, split_spec
from ctxrl.backends.robots.widowx.config import Convention
from ctxrl.core.errors import UsageError
from ctxrl.core.settings import Settings

PromptFormat = Literal["task", "state", "padded_state"]
Normalisation = Literal["quantile", "mean_std", "min_max"]

FILES = ("tokenizer", "stats", "adapter")  # The options that take a path or a Hub name.


class Options(Settings):
    preset: str | None = None
    tokenizer: str | None = None
    stats: str | None = None
    adapter: str | None = None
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
    train: Literal["expert", "full", "lora"] = "expert"
    rank: int | None = Field(default=None, ge=1, le=256)
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    cache_gb: float = Field(default=2, ge=0, le=10_000)


def parse(spec: str) -> tuple[str, Options]:
    """The checkpoint and the options, with every path made absolute."""
    name, options = split_spec(spec, Options)
    source = name.partition(":")[2]
    if not source:
        raise UsageError("name a checkpoint, as in pi05:PATH or pi05:HUB_ID")
    if options.rank and options.train != "lora":
        raise UsageError("the policy option rank has no effect without train=lora")
    paths = {key: absolute(path) for key in FILES if (path := getattr(options, key))}
    return absolute(source), options.model_copy(update=paths)


def at_commits(source: str, options: Options) -> tuple[str, Options]:
    """With each Hub name pinned to the commit that the cache holds."""
    names = {key: pinned(name) for key in FILES if (name := getattr(options, key))}
    return pinned(source), options.model_copy(update=names)


def canonical(source: str, options: Options) -> str:
    return join_spec(f"pi05:{source}", options)
