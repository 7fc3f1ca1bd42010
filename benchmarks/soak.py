"""Memory and open files over 2,000 LIBERO episodes, and over 500 resets with cameras."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import save

from ctxrl.backends.tasks import resolve_tasks
from ctxrl.backends.workers.local import LocalWorkers
from ctxrl.core.rollout.jobs import FirstObservation

TASK = "libero_90/KITCHEN_SCENE6_close_the_microwave"
EPISODES, RESETS = 2000, 500
MARKS = (0.1, 0.25, 0.5, 0.75, 1)


def usage(pid):
    kilobytes = int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
    return {
        "mb": round(kilobytes * 1024 / 1e6, 1),
        "open_files": len(list(Path(f"/proc/{pid}/fd").iterdir())),
    }


def worker_of(pid):
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    (worker,) = (
        child for child in children if "workers.process" in Path(f"/proc/{child}/cmdline").read_text()
    )
    return worker


def episodes(out):
    command = [
        sys.executable,
        "-m",
        "ctxrl",
        "collect",
        "--task",
        TASK,
        "--policy",
        "scripted",
        "--workers",
        "1",
    ]
    samples = {}
    # A few more than are counted, so that it is still running at the last mark.
    with subprocess.Popen([*command, "--episodes", str(EPISODES + 50), "--out", out]) as run:
        for mark in (round(share * EPISODES) for share in MARKS):
            while len(list(Path(out).glob("episodes/[!.]*.h5"))) < mark:
                assert run.poll() is None
                time.sleep(0.5)
            samples[mark] = {"main": usage(run.pid), "worker": usage(worker_of(run.pid))}
        run.terminate()
    return samples


def resets():
    samples, (task,) = {}, resolve_tasks([TASK])
    with LocalWorkers(1) as workers:
        for number in range(1, RESETS + 1):
            workers.send(0, FirstObservation(task))
            assert "agentview_image" in workers.receive()[0][1]
            if number / RESETS in MARKS:
                samples[number] = usage(worker_of(os.getpid()))
    return samples


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        save("soak", {"episodes": episodes(scratch), "resets_with_cameras": resets()})
