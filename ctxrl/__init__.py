# ruff: noqa: F405
"""Take a robot policy from near-zero success to a working skill. `ctxrl.api` has what this package offers."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ctxrl.api import *  # noqa: F403


__all__ = ["collect", "compare", "evaluate", "finetune", "pretrain", "search_prompts", "train_disc"]
__all__ += ["BusyError", "CtxrlError", "UsageError", "correct_libero", "load_policy", "open_store"]


def __getattr__(name: str) -> Any:
    """On first use, so that `import ctxrl` is instant."""
    if name in __all__:
        return getattr(importlib.import_module("ctxrl.api"), name)
    raise AttributeError(f"module 'ctxrl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
