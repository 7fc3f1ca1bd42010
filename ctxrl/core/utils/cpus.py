"""How many CPUs this job was given. On a shared machine, that is fewer than it can see."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

SLURM_GRANTS = ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE")
# Those of torch and BLAS, the software renderer, the tokenizers and torch's compiler.
THREAD_POOLS = ("OMP_NUM_THREADS", "LP_NUM_THREADS", "RAYON_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS")


def granted_cpus(root: Path = Path("/")) -> int:
    visible = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    slurm = [int(os.environ[name]) for name in SLURM_GRANTS if os.environ.get(name, "").isdecimal()]
    return max(1, min([visible, *slurm, *_quotas(root)]))


def limit_threads() -> None:
    """Call it before NumPy or torch is imported. Left alone, they size their pools by the whole machine."""
    # Threads that spin while they wait run a hundred times slower on a machine that others use.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if (cpus := granted_cpus()) < (os.cpu_count() or 1):
        for name in THREAD_POOLS:
            os.environ.setdefault(name, str(cpus))


def _quotas(root: Path) -> Iterator[int]:
    """Of this process's cgroups and all above them, in version 2 or 1."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for folder in (root / "sys/fs/cgroup" / controllers / above for above in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
                quota, period = map(int, " ".join((folder / file).read_text() for file in files).split())
                if quota > 0:
                    yield math.ceil(quota / period)
