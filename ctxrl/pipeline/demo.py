"""The demo, as the commands that a user would type."""

import json
import logging
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from ctxrl.backends import gpus
from ctxrl.backends.children import tethered
from ctxrl.backends.tasks import resolve_tasks
from ctxrl.core.errors import CtxrlError
from ctxrl.core.files import write_text
from ctxrl.datasets.artifact import produce
from ctxrl.pipeline.commands import PAGE, DemoOptions
from ctxrl.reports.demo import demo_page
from ctxrl.reports.tables import score_cells, table

log = logging.getLogger(__name__)

TARGET = "libero_90/KITCHEN_SCENE6_close_the_microwave"
PRETRAINING = (  # The scene's two other tasks.
    "libero_90/KITCHEN_SCENE6_put_the_yellow_and_white_mug_to_the_front_of_the_white_mug",
    "libero_10/KITCHEN_SCENE6_put_the_yellow_and_white_mug_in_the_microwave_and_close_it",
)
TIME_LIMIT = "--time-limit 160"  # Twice a success's length. A failure would otherwise cost 400 steps.
# Each command's options, by what the policy reads.
OPTIONS = {
    "state": {
        "collect": "--episodes 30",
        "pretrain": "--labels captions",
        "search-prompts": f"--enough 20 {TIME_LIMIT}",  # The first eight can all come from two layouts.
        "finetune": f"--steps 4000 {TIME_LIMIT}",
    },
    "pixels": {  # A CPU takes longer over a frame than over fifty steps.
        "collect": "--episodes 5 --obs pixels --image-size 128",
        "pretrain": "--labels captions --updates 1500",
        "eval": "--episodes 20",
        "search-prompts": f"--enough 8 {TIME_LIMIT}",
        "train-disc": "--image-encoder thumbnail",
        "finetune": f"--steps 2000 {TIME_LIMIT}",
    },
}


def demo(options: DemoOptions) -> dict[str, Any]:
    resolve_tasks([TARGET])
    with produce(options.out, "demo", "demo", options.recorded(task=[TARGET]), {}) as artifact:

        def stage(name: str, command: str, *arguments: object) -> dict[str, Any]:
            own = OPTIONS[options.obs].get(command, "").split()
            return _run_command(options, command, *arguments, *own, "--out", folder / name)

        folder = (
            artifact.path.relative_to(Path.cwd())
            if artifact.path.is_relative_to(Path.cwd())
            else artifact.path
        )
        tasks = [word for task in PRETRAINING for word in ("--task", task)]
        stage("demonstrations", "collect", *tasks, "--policy", "scripted")
        base = stage("base", "pretrain", folder / "demonstrations")
        before = stage("before", "eval", folder / "base", "--task", TARGET)
        stage("search", "search-prompts", "--task", TARGET, "--policy", folder / "base")
        stage("discriminator", "train-disc", folder / "search")
        finetuned = stage("finetuned", "finetune", folder / "discriminator")
        after = stage("after", "eval", folder / "finetuned")

        gpus.claim_for_renderers(options.device, 1)
        page = artifact.path / PAGE
        write_text(page, demo_page(artifact.path))
        rows = [["before", *score_cells(before)], ["after", *score_cells(after)]]
        for line in [
            "",
            TARGET,
            *table([["", "success", "episodes", "95% interval"], *rows]),
            "",
            f"Open {page}",
        ]:
            log.info("%s", line)
        artifact.finish({"before": before["success_rate"], "after": after["success_rate"]})
        return {
            "path": str(artifact.path),
            "task": TARGET,
            "base_policy": base["path"],
            "policy": finetuned["path"],
            "before": before,
            "after": after,
            "report": str(page),
        }


def _run_command(options: DemoOptions, *arguments: object) -> dict[str, Any]:
    """Print a command and run it, exactly as a user could."""
    words = [str(argument) for argument in arguments]
    for name, value in options.model_dump(
        include={"seed", "device", "workers"}, exclude_defaults=True
    ).items():
        words += [f"--{name}", str(value)]
    log.info("")
    log.info("$ ctxrl %s", shlex.join(words))
    command = [sys.executable, "-P", "-m", "ctxrl", *words, "--json"]
    with tethered(command, stdout=subprocess.PIPE) as process:
        try:
            output, _ = process.communicate()
        finally:
            process.terminate()
            process.wait()  # For it to put the terminal back.
    if process.returncode:
        error = CtxrlError(f"the demo stopped at {words[0]}")
        error.exit_status = max(process.returncode, 1)
        raise error
    return json.loads(output)
