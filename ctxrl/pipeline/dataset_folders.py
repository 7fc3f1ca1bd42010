"""LeRobot's and Bridge's folders in ctxrl's terms. What a folder leaves open, the user is asked for."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from ctxrl.backends.robots.widowx.config import CONVENTIONS
from ctxrl.backends.tasks import resolve_tasks, robot_driver
from ctxrl.core.episode import Episode, Summary
from ctxrl.core.errors import UsageError, unknown
from ctxrl.core.object_poses import FINGERS, HAND, WRIST
from ctxrl.core.protocols import Arrays, Task, is_image
from ctxrl.datasets import bridge, lerobot
from ctxrl.datasets.demo_file import quaternions
from ctxrl.pipeline.commands import StoreImportOptions

if TYPE_CHECKING:
    from ctxrl.datasets.lerobot.reading import LerobotFolder

SCENE_CAMERA, WRIST_CAMERA = "agentview_image", "robot0_eye_in_hand_image"
# LeRobot's and openpi's copies of LIBERO have these cameras, mirrored, and a state of 8 numbers.
LIBERO_CAMERAS = {"image_image": SCENE_CAMERA, "image2_image": WRIST_CAMERA, "wrist_image": WRIST_CAMERA}
LIBERO_SUITES = ("libero_spatial", "libero_object", "libero_goal", "libero_10")


def is_dataset(path: Path) -> bool:
    return (path / lerobot.INFO).is_file() or any(path.rglob(bridge.ACTIONS))


class DatasetFolder:
    """A `Recording`."""

    def __init__(self, path: Path, options: StoreImportOptions, task: Task | None) -> None:
        self.path, self._is_libero = path, False
        self._side = options.image_size if "image_size" in options.model_fields_set else None
        if options.split or options.obs == "pixels":
            raise UsageError(
                f"{path} has neither splits nor a simulator's states, so --split and --obs do not apply"
            )
        stated = options.convention and CONVENTIONS.get(options.convention, options.convention)
        self._folder: LerobotFolder | bridge.BridgeFolder
        if (path / lerobot.INFO).is_file():
            self._open_lerobot(stated)
        else:
            self._folder = bridge.BridgeFolder(path, CONVENTIONS["bridge"])
        folder = self._folder
        self.digest, self.action_size, self.left_out = folder.digest, folder.action_size, folder.left_out
        known = CONVENTIONS["libero"] if self._is_libero else folder.header.action_convention
        if known and stated not in (None, known):
            raise UsageError(f"{path} acts in {known!r}, so leave out --convention")
        self.header = replace(folder.header, action_convention=known or stated)
        self.summaries = {
            name: replace(summary, action_convention=known or stated or summary.action_convention)
            for name, summary in folder.summaries.items()
        }
        if not (task or options.prompt or all(each.prompt for each in self.summaries.values())):
            raise UsageError(f"some episodes of {path} have no instruction; give --prompt")
        self._renames = (LIBERO_CAMERAS if self._is_libero else {}) | dict(
            self._asked_renames(options.camera)
        )
        cameras = [self._renames.get(key, key) for key in folder.cameras]
        if len(set(cameras)) < len(cameras):
            raise UsageError(f"--camera would give two cameras of {path} the same name")
        if task and not robot_driver(task.name):
            self._require_fit(task, cameras)

    def read(self, name: str, summary: Summary) -> Episode:
        episode = self._folder.read(name, summary)
        obs = {
            self._renames.get(key, key): self._frames(rows) if is_image(key) else rows
            for key, rows in episode.obs.items()
        }
        return replace(episode, obs=_from_libero_keys(obs) if self._is_libero else obs)

    def _open_lerobot(self, convention: str | None) -> None:
        lerobot.require_pyarrow()
        from ctxrl.datasets.lerobot.reading import LerobotFolder

        self._folder = folder = LerobotFolder(self.path)
        cameras_fit = bool(folder.cameras) and set(folder.cameras) <= LIBERO_CAMERAS.keys()
        if cameras_fit and (folder.size_of("robot_state"), folder.action_size) == (8, 7):
            tasks = _libero_tasks()
            prompts = {each.prompt for each in folder.summaries.values()}
            says_so = CONVENTIONS["libero"] in (convention, folder.header.action_convention)
            self._is_libero = says_so or prompts <= tasks.keys()
            unnamed = (
                self._is_libero and not folder.header.action_convention
            )  # ctxrl's export names its tasks.
            for name, summary in folder.summaries.items() if unnamed else ():
                folder.summaries[name] = replace(summary, task=tasks.get(summary.prompt, summary.task))
        # Those copies of LIBERO say 10 steps a second, though they hold all 20.
        rate = re.search(r"([\d.]+) Hz", convention or "")
        if rate and float(rate[1]) != folder.fps and not (self._is_libero or folder.header.action_convention):
            raise UsageError(
                f"{self.path} has {folder.fps:g} steps a second, but {convention!r} has {rate[1]}"
            )

    def _asked_renames(self, pairs: list[str]) -> Iterator[tuple[str, str]]:
        for pair in pairs:
            theirs, ours = (
                f"{name.removeprefix(lerobot.IMAGES).removesuffix('_image')}_image"
                for name in pair.split("=")
            )
            if (theirs := bridge.CAMERAS.get(pair.partition("=")[0], theirs)) not in self._folder.cameras:
                raise unknown(f"camera of {self.path}:", theirs, self._folder.cameras or ["none"])
            yield theirs, ours

    def _require_fit(self, task: Task, cameras: list[str]) -> None:
        if not self.header.action_convention:
            raise UsageError(
                f"{self.path} does not say what its actions mean; "
                f"if they are what {task.name} takes, give --convention '{task.action_convention}'"
            )
        for key in (key for key in cameras if task.redrawable and key not in (SCENE_CAMERA, WRIST_CAMERA)):
            raise UsageError(
                f"{task.name} has no camera {key}; give --camera {key.removesuffix('_image')}=agentview, "
                "or =robot0_eye_in_hand for the wrist's"
            )

    def _frames(self, frames: np.ndarray) -> np.ndarray:
        if self._side:
            size = self._side, self._side
            frames = np.stack(
                [np.asarray(Image.fromarray(each).resize(size, Image.Resampling.LANCZOS)) for each in frames]
            )
        return frames[:, :, ::-1] if self._is_libero else frames


def _libero_tasks() -> dict[str, str]:
    """By instruction. Without LIBERO installed, only --convention can tell its data."""
    try:
        return {task.instruction: task.name for task in resolve_tasks(LIBERO_SUITES)}
    except UsageError:
        return {}


def to_libero_keys(obs: Arrays) -> Arrays:
    from ctxrl.backends.openpi_keys import camera_frames, state_vector  # It imports torch.

    scene, wrist = camera_frames(obs)[:, :, :, ::-1].swapaxes(0, 1)
    return {"image_image": scene, "image2_image": wrist, "robot_state": state_vector(obs)}


def _from_libero_keys(obs: Arrays) -> Arrays:
    position, rotation, fingers = np.split(obs["robot_state"], [3, 6], axis=1)
    frames = {key: rows for key, rows in obs.items() if is_image(key)}
    return frames | {HAND: position, WRIST: quaternions(rotation), FINGERS: fingers}
