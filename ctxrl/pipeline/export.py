"""Write a policy as a whole checkpoint, for the program that it came from."""

import logging
import tempfile
from pathlib import Path
from typing import Any

from ctxrl.backends.policies import PI0_FAMILY, SAVED_IN, load_saved, policy_artifact
from ctxrl.backends.policies.pi05.checkpoint import Checkpoint
from ctxrl.backends.policies.python.loading import open_policy
from ctxrl.backends.policies.python.policy import PythonPolicy
from ctxrl.backends.policies.python.spec import LEROBOT
from ctxrl.core.errors import UsageError
from ctxrl.core.files import read_json
from ctxrl.core.finetune import per_prompt
from ctxrl.pipeline.commands import ExportOptions

log = logging.getLogger(__name__)


def export(options: ExportOptions) -> dict[str, Any]:
    spec, out = options.policy, options.out.expanduser().resolve()
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UsageError(f"{out} is not empty; choose a new folder for --out")
    if spec.startswith(PI0_FAMILY):
        return _for_openpi(Checkpoint.open(spec), out)
    if spec.startswith(LEROBOT):
        return _for_lerobot(open_policy(spec, "cpu", named=True), out)
    artifact = policy_artifact(spec)
    saved, description, added = _base_of(artifact.path / SAVED_IN) if artifact else (Path(), {}, [])
    if not (description.get("family") == "pi05" or description.get("spec", "").startswith(LEROBOT)):
        raise UsageError(
            f"{spec} is not Pi0.5's, Pi0's or LeRobot's, so only ctxrl runs it; use 'ctxrl serve'"
        )
    if added and not options.weights_only:
        raise UsageError(
            f"{spec} is not those weights alone: it acts through a {added[0]} network, which only ctxrl has; "
            "use 'ctxrl serve', or give --weights-only and evaluate the result again"
        )
    if artifact and (prompts := read_json(artifact.path / SAVED_IN / "policy.json").get("prompts")):
        log.info("the checkpoint will use these weights for every prompt, not only %s", prompts)
    if description["family"] == "pi05":
        return _for_openpi(Checkpoint.load(saved), out)
    policy = load_saved(saved, "cpu")
    assert isinstance(policy, PythonPolicy)
    return _for_lerobot(policy, out)


def _base_of(saved: Path) -> tuple[Path, dict[str, Any], list[str]]:
    """The newest weights' folder and description, and the families of the networks on top of them."""
    description = read_json(saved / "policy.json")
    if description["family"] == per_prompt.FAMILY:
        return _base_of(saved / per_prompt.TUNED)
    if not (saved / "base").is_dir():
        return saved, description, []
    base, its_description, added = _base_of(saved / "base")
    return base, its_description, [description["family"], *added]


def _for_openpi(checkpoint: Checkpoint, out: Path) -> dict[str, Any]:
    settings = checkpoint.export(out)
    log.info("run it in openpi with %s", ", ".join(f"{name}={value}" for name, value in settings.items()))
    return {"path": str(out), "openpi": settings}


def _for_lerobot(policy: PythonPolicy, out: Path) -> dict[str, Any]:
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=out.parent) as scratch:
        policy.export(whole := Path(scratch, "checkpoint"))
        whole.replace(out)
    return {"path": str(out)}
