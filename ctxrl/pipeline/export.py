"""Write a Pi0.5 or Pi0 policy as a whole checkpoint that openpi loads."""

import logging
from typing import Any

from ctxrl.backends.policies import PI0_FAMILY, SAVED_IN, policy_artifact
from ctxrl.backends.policies.pi05.checkpoint import Checkpoint
from ctxrl.core.errors import UsageError
from ctxrl.core.files import read_json
from ctxrl.core.finetune import per_prompt
from ctxrl.pipeline.commands import ExportOptions

log = logging.getLogger(__name__)


def export(options: ExportOptions) -> dict[str, Any]:
    spec, out = options.policy, options.out.expanduser().resolve()

    artifact = policy_artifact(spec)
    saved, prompts = artifact and artifact.path / SAVED_IN, None
    if saved and (description := read_json(saved / "policy.json"))["family"] == per_prompt.FAMILY:
        saved, prompts = saved / per_prompt.TUNED, description["prompts"]
    if spec.startswith(PI0_FAMILY):
        checkpoint = Checkpoint.open(spec)
    elif saved and read_json(saved / "policy.json")["family"] == "pi05":
        checkpoint = Checkpoint.load(saved)
    else:
        raise UsageError(
            f"{spec} is not Pi0.5's or Pi0's weights alone, so openpi cannot run it; use 'ctxrl serve'"
        )
    settings = checkpoint.export(out)
    if prompts:
        log.info("openpi will use these weights for every prompt, not only %s", prompts)
    log.info("run it in openpi with %s", ", ".join(f"{name}={value}" for name, value in settings.items()))
    return {"path": str(out), "openpi": settings}
