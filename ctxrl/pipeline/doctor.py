"""Check versions, the GPU, rendering and any server named, and say how to fix each fault."""

import functools
import importlib.util
import os
import shutil
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

from ctxrl.backends.tasks import robot_driver
from ctxrl.core.errors import BusyError, CtxrlError
from ctxrl.core.protocols import View
from ctxrl.core.utils.cpus import granted_cpus
from ctxrl.pipeline.commands import STOCK_TASK, DoctorOptions

LEAST_FREE_BYTES = 1e9
PROBE_SECONDS = 120


def doctor(options: DoctorOptions) -> dict[str, Any]:
    checks: dict[str, Callable[[], str]] = {
        "versions": _versions,
        "cpus": lambda: f"{granted_cpus()} of {os.cpu_count()} are this job's",
        "disk": _disk,
        "gpu": _gpu,
    }
    for task in options.task or ([STOCK_TASK] if importlib.util.find_spec("libero") else []):
        checks[task] = functools.partial(_task, task, options.ray)
    for name, asked, check in (
        ("ray", options.ray, _ray),
        ("policy", options.policy, _policy),
        ("vlm", options.vlm, _vlm),
    ):
        checks |= {name: functools.partial(check, options)} if asked else {}
    found = []
    for name, check_one in checks.items():
        try:
            found.append({"check": name, "ok": True, "detail": check_one()})
        except (CtxrlError, OSError, ImportError) as error:
            found.append({"check": name, "ok": False, "detail": str(error)})
    return {"checks": found, "faults": sum(not entry["ok"] for entry in found)}


def _versions() -> str:
    """Of the simulator above all: under another MuJoCo, scenes settle and render differently."""
    from packaging.requirements import Requirement

    from ctxrl.datasets.artifact import library_versions

    unfit = []
    for wanted in map(Requirement, metadata.requires("ctxrl") or []):
        if wanted.marker and not wanted.marker.evaluate({"extra": "libero"}):
            continue
        installed = next((found.version for found in metadata.distributions(name=wanted.name)), None)
        if not (wanted.specifier.contains(installed, prereleases=True) if installed else wanted.marker):
            unfit.append((f"{wanted.name} is {installed or 'missing'}", f"'{wanted.name}{wanted.specifier}'"))
    if unfit:
        faults, fixes = zip(*unfit, strict=True)
        raise CtxrlError(f"{', '.join(faults)}; run: uv pip install {' '.join(fixes)}")
    return ", ".join(f"{name} {version}" for name, version in library_versions().items())


def _disk() -> str:
    from huggingface_hub.constants import HF_HUB_CACHE

    free = shutil.disk_usage(Path.cwd()).free
    if free < LEAST_FREE_BYTES or not os.access(Path.cwd(), os.W_OK):
        raise CtxrlError(f"{Path.cwd()} is read-only or nearly full; give --out a folder elsewhere")
    cache = Path(HF_HUB_CACHE).absolute()
    if not cache.exists() and not os.access(next(filter(Path.exists, cache.parents)), os.W_OK):
        raise CtxrlError(f"downloaded models cannot be kept in {cache}; set HF_HOME to a folder of yours")
    return f"{free / 1e9:.0f} GB free here; models are kept in {cache}"


def _gpu() -> str:
    import torch

    from ctxrl.backends import gpus

    if not (cards := gpus.visible()):
        return "CUDA offers no card, so everything runs on the CPU"
    if not torch.cuda.is_available():
        raise CtxrlError(
            f"the driver offers a GPU that torch {torch.__version__} cannot use; "
            "install torch's build for the CUDA version that nvidia-smi shows"
        )
    memory = gpus.memory()
    free = [memory.get(card, gpus.UNKNOWN).free for card in cards]
    return ", ".join(f"cuda:{number} has {size / 1e9:.1f} GB free" for number, size in enumerate(free))


def _task(spec: str, ray: str | None) -> str:
    from ctxrl.backends import gpus
    from ctxrl.backends.tasks import resolve_tasks
    from ctxrl.backends.workers import cluster
    from ctxrl.backends.workers.local import LocalWorkers
    from ctxrl.core.protocols import is_image
    from ctxrl.core.rollout.jobs import FirstObservation, run_alone

    if driver := robot_driver(spec):
        with driver.drive(View(), dry_run=True) as robot:
            robot.connect()
        return "the arm's server answers; nothing was moved"
    task = resolve_tasks([spec])[0]
    if ray:
        cluster.connect(ray)
    else:
        gpus.claim_for_renderers("auto", 1)
    with (cluster.RayWorkers if ray else LocalWorkers)(1, PROBE_SECONDS) as worker:
        obs = run_alone(
            FirstObservation(task), worker, "it failed (if in the renderer, try MUJOCO_GL=osmesa)"
        )
    frames = {key: frame for key, frame in obs.items() if is_image(key)}
    if blank := [camera for camera, frame in frames.items() if frame.min() == frame.max()]:
        raise CtxrlError(f"{blank[0]} is blank; choose another MUJOCO_EGL_DEVICE_ID, or MUJOCO_GL=osmesa")
    return f"renders {', '.join(frames)}" if frames else "runs, and has no cameras"


def _ray(options: DoctorOptions) -> str:
    from ctxrl.backends.workers import cluster

    return f"the nodes have {cluster.connect(options.ray)} CPUs"


def _policy(options: DoctorOptions) -> str:
    from ctxrl.backends.policies import REMOTE, load_policy
    from ctxrl.backends.tasks import resolve_tasks

    simulated = [task for task in resolve_tasks(options.task) if not robot_driver(task.name)]
    try:
        return f"{load_policy(str(options.policy), simulated, 'auto').identity} is ready"
    except BusyError as error:
        if not str(options.policy).startswith(REMOTE):
            raise
        raise BusyError(f"{error}; start it with 'ctxrl serve', or check its host and port") from None


def _vlm(options: DoctorOptions) -> str:
    import numpy as np

    from ctxrl.backends.vlms import load_chat_model
    from ctxrl.backends.vlms.chat import Question

    if options.vlm == "offline":
        return "needs no model"
    model, picture = load_chat_model(str(options.vlm), options, "auto"), np.zeros((64, 64, 3), np.uint8)
    asked = 'What colour is this picture? Answer as {"colour": "..."}.'
    reply = model.ask(Question("You describe pictures.", asked, [picture], "colour", {"type": "string"}, 0))
    if not reply.text.strip():
        raise CtxrlError("its reply is empty; if it thinks first, raise --vlm-tokens")
    return f"answers a question about a picture: {reply.text.strip()[:60]}"
