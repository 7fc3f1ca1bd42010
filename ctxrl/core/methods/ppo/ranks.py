"""One gradient from several processes, which torchrun starts.

Rank 0 runs the command. The others keep no state: for each update they take its weights and a share of the
batch, and give back a gradient. So they cannot drift, and a run resumes on any number of them.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ctxrl.core.errors import CtxrlError, UsageError

Parameters = Sequence[torch.nn.Parameter]

PATIENCE = timedelta(days=7)  # The others wait out a whole round. A death is noticed at once.


def count() -> int:
    return int(os.environ["WORLD_SIZE"]) if dist.is_torchelastic_launched() else 1


def is_helper() -> bool:
    return count() > 1 and os.environ["RANK"] != "0"


def own_device(device: str) -> str:
    """`--device`, with a card for each of a machine's ranks."""
    if count() == 1 or not torch.cuda.is_available():
        return device
    return re.sub(r"^(auto|cuda)(?!:)", f"cuda:{os.environ['LOCAL_RANK']}", device)


@contextlib.contextmanager
def joined(policy: str) -> Iterator[None]:
    """`policy` is an identity. Frozen weights are never sent, so every rank must have loaded the same."""
    if count() == 1:
        yield
        return
    policies: list[str | None] = [None] * count()
    with _talking():
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo", timeout=PATIENCE
        )
        dist.all_gather_object(policies, policy)
    if len(set(policies)) > 1:
        raise UsageError(f"the ranks loaded different policies: {policies}")
    yield
    if not is_helper():
        _deal([None] * count())
    dist.destroy_process_group()


@contextlib.contextmanager
def helped(parameters: Parameters, shares: Sequence[Any]) -> Iterator[None]:
    """On rank 0, around its own backward passes. The others' gradients on `shares` are added to its own."""
    if shares:
        _deal([None, *shares])
        _send_weights(parameters)
    yield
    if shares:
        _sum_gradients(parameters)


def serve(parameters: Parameters, backward: Callable[..., None]) -> None:
    """On the other ranks, until rank 0 is done. A share is the arguments of `backward`."""
    while (share := _deal(None)) is not None:
        _send_weights(parameters)
        backward(*share)
        _sum_gradients(parameters)
        for parameter in parameters:
            parameter.grad = None


@contextlib.contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise CtxrlError(f"lost touch with another rank: {str(error).splitlines()[0]}") from None


@_talking()
def _deal(shares: list[Any] | None) -> Any:
    own = [None]
    dist.scatter_object_list(own, shares, src=0)
    return own[0]


@_talking()
@torch.no_grad()
def _send_weights(parameters: Parameters) -> None:
    for parameter in parameters:
        weights = parameter.detach().contiguous()
        dist.broadcast(weights, src=0)
        parameter.copy_(weights)


@_talking()
def _sum_gradients(parameters: Parameters) -> None:
    # To Adam, no gradient is not the same as a gradient of zero.
    users = torch.tensor([int(parameter.grad is not None) for parameter in parameters])
    dist.all_reduce(users)
    for parameter, used in zip(parameters, users.tolist(), strict=True):
        if used:
            gradient = (
                torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            ).contiguous()
            dist.reduce(gradient, dst=0)
            parameter.grad = gradient
