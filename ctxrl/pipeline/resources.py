"""Whether a run with cameras fits this machine, asked before it starts."""

import logging
import os
import shutil
from pathlib import Path

from ctxrl.core.errors import UsageError

log = logging.getLogger(__name__)

# A worker with cameras, which the largest scenes take to 3 GB, and how much of the memory they may plan on.
WORKER_BYTES, WORKERS_SHARE = 2e9, 0.5
# Of two cameras in LIBERO: the policy looks every five steps, and frames compress to a little over half.
BYTES_PER_STEP_AND_PIXEL = 2 * 3 * 0.55 / 5
STEPS_PER_DRAWN_FRAME = 9  # In bytes: it is not compressed.
SHORTEST_SHARE = 0.25  # Of its step limit, that even a good policy's episode takes.


def camera_workers(wanted: int, chosen: bool) -> int:
    """A number that the user has `chosen` is kept or refused, and the default is lowered to fit."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if not chosen:
        return max(1, min(wanted, int(WORKERS_SHARE * memory / WORKER_BYTES)))
    if wanted > 1 and wanted * WORKER_BYTES > memory:
        raise UsageError(
            f"{wanted} workers with cameras need about {wanted * WORKER_BYTES / 1e9:.0f} GB of memory, "
            f"and this machine has {memory / 1e9:.0f} GB; lower --workers"
        )
    return wanted


def require_disk(out: Path | None, side: int, steps: int, at_most: bool, advice: str) -> None:
    """For the frames of that many steps. With `at_most`, episodes that succeed will take fewer."""
    folder = (out or Path()).expanduser().absolute()
    held = sum(file.stat().st_size for file in folder.glob("episodes/*.h5")) if out else 0
    free = shutil.disk_usage(next(filter(Path.exists, (folder, *folder.parents)))).free + held
    needed = steps * side**2 * BYTES_PER_STEP_AND_PIXEL
    problem = f"this run's frames take {'up to' if at_most else 'about'} {needed / 1e9:,.0f} GB"
    problem += f", and the disk has {free / 1e9:,.0f} GB for them; {advice}"
    if needed * (SHORTEST_SHARE if at_most else 1) > free:
        raise UsageError(problem)
    if needed > free:
        log.warning("%s", problem)
