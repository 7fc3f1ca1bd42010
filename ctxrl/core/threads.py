"""How many CPU threads torch uses."""

import contextlib
from collections.abc import Iterator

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
