"""Compiling a block once, for every batch size and prompt length."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ctxrl.core.errors import UsageError

# A split sum would round according to whichever batch size came first.
SETTINGS: dict[str, Any] = {"options": {"split_reductions": False}}
MOST_VERSIONS = 64  # Of one block: a batch of one, gradients, and each model size or dtype add one.


_varying: dict[Callable[..., Any], list[tuple[int, ...]]] = {}


def varying[Block: Callable[..., Any]](**dimensions: tuple[int, ...]) -> Callable[[Block], Block]:
    """Declare which dimensions of a block's arguments count rows or tokens. The rest compile as constants."""

    def declare(block: Block) -> Block:
        _varying[block] = [dimensions.get(name, ()) for name in inspect.signature(block).parameters]
        return block

    return declare


@functools.cache
def compiled(block: Callable[..., Any]) -> Callable[..., Any]:
    from torch._dynamo import config, exc, maybe_mark_dynamic

    config.cache_size_limit = MOST_VERSIONS
    warnings.filterwarnings("ignore", "TensorFloat32")  # Its advice would break parity in float32.
    fast = torch.compile(block, dynamic=False, fullgraph=True, **SETTINGS)

    def run(*arguments: Any) -> Any:
        for argument, dimensions in zip(arguments, _varying[block], strict=True):
            if dimensions:
                for tensor in argument if isinstance(argument, tuple) else [argument]:
                    maybe_mark_dynamic(tensor, dimensions)
        try:
            return fast(*arguments)
        except exc.BackendCompilerFailed as error:
            reason = str(error).strip().partition("\n")[0]
            raise UsageError(
                f"torch.compile failed ({reason}); set CTXRL_TUNED=0 to run without it"
            ) from error

    return run
