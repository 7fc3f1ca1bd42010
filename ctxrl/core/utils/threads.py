"""How torch uses the CPU: its threads, and the precision of its matrix products."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

ALL_THREADS = torch.get_num_threads()
SMALL_NETWORK = 2_000_000  # Parameters.


def use_threads_for(parameters: int) -> None:
    """One thread for a small network: it gains little from more, and loses a lot when a core is busy.

    Its results then also do not depend on how many cores the machine has.
    """
    torch.set_num_threads(ALL_THREADS if parameters > SMALL_NETWORK else 1)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """For the small networks that learn beside a policy of any size."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextlib.contextmanager
def coarse_products() -> Iterator[None]:
    """For training. oneDNN takes over, and may multiply in bfloat16; sums and weights stay in float32."""
    matmul: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        yield
    finally:
        matmul.fp32_precision = before
