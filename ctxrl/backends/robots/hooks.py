"""Shell commands that label episodes and set the scene. Their data comes in variables, never in the line."""

import os
import subprocess
import tempfile
from typing import IO

from ctxrl.backends.children import tethered
from ctxrl.backends.robots.pictures import picture_file
from ctxrl.core.episode import Episode, EpisodeStore, Label, Plan, Verdict
from ctxrl.core.errors import CtxrlError
from ctxrl.core.rollout.real_robot import StoppedError

VERDICTS: dict[str, Verdict] = {"success": "success", "failure": "failure", "discard": "discarded"}
MOST_SECONDS = 600
STANDARD_ERROR = 2
TAIL = 4096  # Bytes of the output that are searched for its last line.


class LabelCommand:
    """The verdict is a word, and not the exit status: a script that crashed must not read as a failure."""

    def __init__(self, command: str) -> None:
        self._command = command

    def label(self, episode: Episode, store: EpisodeStore, just_ended: bool) -> Label:
        summary = episode.summary
        with picture_file(episode) as picture, tempfile.TemporaryFile() as output:
            variables = _variables(summary.task, summary.index, summary.original_prompt, summary.prompt)
            variables |= {
                "CTXRL_EPISODE": str(store.path(summary)),
                "CTXRL_PICTURE": str(picture),
                "CTXRL_STATE": " ".join(f"{value:.6f}" for value in episode.final_state),
                "CTXRL_JUST_ENDED": str(int(just_ended)),
            }
            _run("--label-cmd", self._command, variables, output)
            output.seek(max(0, output.seek(0, os.SEEK_END) - TAIL))
            word = output.read().decode("utf-8-sig", "replace").strip().rpartition("\n")[2].strip().lower()
        if word == "stop":
            raise StoppedError("stopped by --label-cmd")
        if word not in VERDICTS:
            raise CtxrlError(f"--label-cmd must print success, failure, discard or stop, not {word[-80:]!r}")
        return Label(VERDICTS[word], "command")


class ResetCommand:
    def __init__(self, command: str) -> None:
        self._command = command

    def clear(self) -> None:
        """Nobody is in the scene."""

    def set_scene(self, plan: Plan) -> None:
        variables = _variables(plan.task.name, plan.index, plan.task.instruction, plan.prompt)
        _run("--reset-cmd", self._command, variables | {"CTXRL_SEED": str(plan.seed)}, STANDARD_ERROR)


def _variables(task: str, index: int, goal: str, prompt: str) -> dict[str, str]:
    return {"CTXRL_TASK": task, "CTXRL_INDEX": str(index), "CTXRL_GOAL": goal, "CTXRL_PROMPT": prompt}


def _run(option: str, command: str, variables: dict[str, str], output: IO[bytes] | int) -> None:
    with tethered(["/bin/sh", "-c", command], env=os.environ | variables, stdout=output) as hook:
        try:
            status = hook.wait(MOST_SECONDS)
        except subprocess.TimeoutExpired:
            raise CtxrlError(f"{option} took more than {MOST_SECONDS} s") from None
    if status:
        raise CtxrlError(f"{option} failed with exit status {status}")
