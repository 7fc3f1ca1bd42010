"""Which NVIDIA card a run uses. Nothing here imports torch or creates a context on a card."""

import contextlib
import ctypes
import logging
import math
import os
import re
import time
import uuid
from typing import NamedTuple

from ctxrl.core.errors import BusyError, UsageError

log = logging.getLogger(__name__)

RENDER_ON = "CTXRL_RENDER_ON"  # For workers: a card's UUID, or SOFTWARE.
SOFTWARE = "software"
RENDERER_BYTES = 0.6e9
POLLING_SECONDS = 5.0


class Request(NamedTuple):
    """What `--device` asks for."""

    name: str
    card: int | None
    wait: float
    gb: float | None


class Memory(NamedTuple):
    free: float
    total: float


UNKNOWN = Memory(math.inf, math.inf)  # A MIG slice or unified memory, which is tried without a check.

_claimed: Request | None = None


def parse(device: str) -> Request:
    option = r"(?:wait|gb)=[0-9]{1,9}(?:\.[0-9]+)?"
    found = re.fullmatch(rf"(auto|cpu|cuda(?::([0-9]{{1,4}}))?)(?:\?({option}(?:&{option})?))?", device)
    pairs = re.findall(r"(\w+)=([^&]+)", device)
    options = dict(pairs)
    if not found or len(options) < len(pairs):
        raise ValueError("must be auto, cpu, cuda or cuda:N, with any options as in auto?wait=600&gb=24")
    card, gb = int(found[2]) if found[2] else None, float(options["gb"]) if "gb" in options else None
    return Request(found[1].partition(":")[0], card, float(options.get("wait", 0)), gb)


def claim(device: str, need: float) -> int | None:
    """The CUDA number of a card with `need` more bytes free, or None if there is no card at all.

    The first claim takes the card with most room. Later ones stay on it, and so do the workers' renderers.
    """
    global _claimed
    request, cards = parse(device), visible()
    if not cards:
        return None
    if _claimed and request.card in (None, _claimed.card):
        claim_more(need)
        return _claimed.card
    if (request.card or 0) >= len(cards):
        raise UsageError(f"there is no device cuda:{request.card}: the last is cuda:{len(cards) - 1}")
    card = _await_room(request, need if request.gb is None else request.gb * 1e9)
    _claimed, os.environ[RENDER_ON] = request._replace(card=card), cards[card]
    return card


def claim_more(need: float) -> None:
    """On the card already claimed. A `gb` that the user gave covers the whole run."""
    if _claimed and _claimed.gb is None:
        _await_room(_claimed, need)


def claim_for_renderers(device: str, workers: int) -> None:
    """Call it before the workers start. It applies to a policy that runs on the CPU or elsewhere too."""
    if os.environ.get("MUJOCO_EGL_DEVICE_ID") or os.environ.get("MUJOCO_GL") == "osmesa":
        return
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        os.environ[RENDER_ON] = SOFTWARE
    else:
        claim(device, workers * RENDERER_BYTES)


def visible() -> list[str]:
    """UUIDs in CUDA's order, from the driver, which alone knows what CUDA_VISIBLE_DEVICES means."""
    count, cards = ctypes.c_int(), []
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        if driver.cuInit(0) == 0:
            driver.cuDeviceGetCount(ctypes.byref(count))
    for number in range(count.value):
        handle, identity = ctypes.c_int(), ctypes.create_string_buffer(16)
        driver.cuDeviceGet(ctypes.byref(handle), number)
        driver.cuDeviceGetUuid_v2(identity, handle)
        cards.append(card_name(identity.raw))
    return cards


def card_name(identity: bytes) -> str:
    return f"GPU-{uuid.UUID(bytes=identity)}"


def memory() -> dict[str, Memory]:
    """By UUID. CUDA would say only through a context, which itself takes half a gigabyte."""
    import pynvml

    found = {}
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        log.warning("cannot check for free GPU memory: %s", error)
    for card in visible():
        with contextlib.suppress(pynvml.NVMLError):
            memory = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(card))
            found[card] = Memory(memory.free, memory.total)
    return found


def _await_room(request: Request, need: float) -> int:
    cards = {number: card for number, card in enumerate(visible()) if request.card in (None, number)}
    deadline, announced = time.monotonic() + request.wait, False
    while True:
        known = memory()
        room = {number: known.get(card, UNKNOWN) for number, card in cards.items()}
        best = max(room, key=lambda number: room[number].free)
        if room[best].free >= need:
            return best
        problem = f"this run needs {need / 1e9:.1f} GB of GPU memory"
        if (largest := max(found.total for found in room.values())) < need:
            raise UsageError(
                f"{problem}, and the largest card that it may use has {largest / 1e9:.1f} GB; "
                "try anyway with --device 'auto?gb=0', or use --device cpu"
            )
        problem += f", and the most that is free is {room[best].free / 1e9:.1f} GB, on cuda:{best}"
        if (left := deadline - time.monotonic()) <= 0:
            advice = "" if request.wait else "; to wait for room, give --device 'auto?wait=SECONDS'"
            raise BusyError(problem + advice)
        if not announced:
            log.warning("%s; waiting up to %g seconds", problem, request.wait)
        announced = True
        time.sleep(min(POLLING_SECONDS, left))
