"""Reading the raw trajectories that Bridge's recorder writes on a WidowX."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ctxrl.core.episode import Episode, Summary
from ctxrl.core.errors import UsageError
from ctxrl.core.files import digest_of, read_text
from ctxrl.core.utils.pickles import load_arrays
from ctxrl.datasets.dialects import Header
from ctxrl.datasets.recordings import imported_summary, stateless_episode

ACTIONS, OBSERVATIONS = "policy_out.pkl", "obs_dict.pkl"
ACTION_SIZE = 7
CAMERAS = {"images0": "scene_image"}  # As an arm names its own by default.
PROMPT_CAMERAS_SINCE = "2021-07-23"  # Before that day, each frame came a step late.


class BridgeFolder:
    """Any folder with trajectories somewhere below it."""

    action_size = ACTION_SIZE

    def __init__(self, path: Path, convention: str) -> None:
        self.path, self.left_out = path, set[str]()
        task = f"imported/{path.resolve().name}"
        self.header = Header("bridge", (task,), action_convention=convention, panda=False)
        self.summaries: dict[str, Summary] = {}
        self._cameras: set[str] = set()
        folders = sorted((found.parent for found in path.rglob(ACTIONS)), key=_numerically)
        for folder in folders:
            if steps := len(self._steps(folder)[0]):
                summary = imported_summary(
                    task, len(self.summaries), _prompt(folder), "unknown", steps, convention
                )
                self.summaries[str(folder)] = summary
        if not self.summaries:
            raise UsageError(f"{path} holds no actions: its episodes are empty")
        self.cameras = sorted(self._cameras)
        files = (file for folder in folders for file in sorted(folder.rglob("*")) if file.is_file())
        self.digest = digest_of(files)

    def read(self, name: str, summary: Summary) -> Episode:
        actions, states, cameras = self._steps(Path(name))
        try:
            frames = {key: np.stack([_frame(file) for file in files]) for key, files in cameras.items()}
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot read the frames of {name}: {error}") from error
        return stateless_episode(summary, actions, {"robot_state": states, **frames})

    def _steps(self, folder: Path) -> tuple[np.ndarray, np.ndarray, dict[str, list[Path]]]:
        """The actions, and the state and each camera's file that precede them."""
        try:
            decisions, states = _unpickled(folder / ACTIONS), _unpickled(folder / OBSERVATIONS)["full_state"]
            actions = np.array(
                [each["actions"] if isinstance(each, dict) else each for each in decisions], float
            )
            states = np.array(states, float)
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{folder} is not laid out as Bridge's trajectories: {error!r}") from error
        if len(actions) and (actions.shape[1:] != (ACTION_SIZE,) or len(states) - len(actions) not in (0, 1)):
            raise UsageError(
                f"{folder} has actions of shape {actions.shape}, and states of shape {states.shape}"
            )
        if not (np.isfinite(actions).all() and np.isfinite(states).all()):
            raise UsageError(f"{folder} has actions or states that are not finite")
        dates = re.findall(r"\d{4}-\d\d-\d\d(?=_\d\d-\d\d-\d\d)", str(folder.resolve()))
        late = int(bool(dates) and dates[-1] < PROMPT_CAMERAS_SINCE)
        steps = range(late, len(actions))
        cameras = {
            CAMERAS.get(each.name, f"{each.name}_image"): [each / f"im_{step}.jpg" for step in steps]
            for each in sorted(folder.glob("images[0-9]"))
        }
        for missing in (file for files in cameras.values() for file in files if not file.is_file()):
            raise UsageError(f"{folder} has {len(actions)} actions, but lacks {missing.relative_to(folder)}")
        self._cameras |= cameras.keys()
        self.left_out |= {each.name for each in folder.glob("depth_images*")}
        return actions[: len(steps)], states[late : len(actions)], cameras


def _unpickled(path: Path) -> Any:
    try:
        return load_arrays(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error


def _frame(path: Path) -> np.ndarray:
    with Image.open(path) as picture:
        return np.asarray(picture.convert("RGB"))


def _prompt(folder: Path) -> str:
    """Its annotators' first sentence. Their files also hold a line for their confidence."""
    lines = read_text(folder / "lang.txt").splitlines() if (folder / "lang.txt").exists() else []
    return next((line.strip() for line in lines if line.strip() and not line.startswith("confidence")), "")


def _numerically(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]
