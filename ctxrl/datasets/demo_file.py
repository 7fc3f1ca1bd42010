"""Reading LIBERO, robomimic and robosuite files, and ctxrl's own exports, as episodes."""

import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
import pydantic

from ctxrl.core.episode import Episode, Outcome, Summary
from ctxrl.core.errors import UsageError, unknown
from ctxrl.core.files import digest_of
from ctxrl.core.protocols import Arrays, is_image
from ctxrl.datasets.dialects import attribute, episode_instruction, read_header
from ctxrl.datasets.recordings import LARGEST_EPISODE, imported_summary
from ctxrl.datasets.robomimic import UNUSABLE, copy_episode
from ctxrl.datasets.store import ATTRIBUTES, DEMO, FRESH_LAYOUT, Store

LFS_POINTER = b"version https://git-lfs"
LIBERO_KEYS = {
    "ee_pos": "robot0_eef_pos",
    "gripper_states": "robot0_gripper_qpos",
    "agentview_rgb": "agentview_image",
    "eye_in_hand_rgb": "robot0_eye_in_hand_image",
}
SUMMARY = pydantic.TypeAdapter(Summary)


class DemoFile:
    def __init__(self, path: Path, split: str | None = None) -> None:
        self.path = path
        self.left_out: set[str] = set()
        with self._open() as file:
            demos = self._demos(file, split)
            for demo in demos:
                self._check(demo)
            if not (played := [demo for demo in demos if len(demo["actions"])]):
                raise UsageError(f"{path} holds no actions: its episodes are empty")
            self.header = read_header(path, file["data"], played[0])
            self.action_size: int = played[0]["actions"].shape[1]
            if len({demo["actions"].shape[1] for demo in played}) > 1:
                raise UsageError(f"{path} mixes actions of different sizes")
            if self.header.dialect != "ctxrl":
                demos = [demo for demo in played if len(demo["actions"]) > self.header.shift]
            if not demos:
                raise UsageError(f"{path} holds no actions that follow an observation")
            self.summaries = {demo.name: self._summary(demo, index) for index, demo in enumerate(demos)}
        self.digest = digest_of([path])

    def read(self, name: str, summary: Summary) -> Episode:
        with self._open() as file:
            demo, shift = file[name], self.header.shift
            steps = slice(shift, shift + summary.steps)
            states = demo["states"][steps] if _has_states(demo) else np.empty((summary.steps, 0))
            return Episode(
                summary,
                init_state=states[0],
                actions=demo["actions"][steps],
                states=states,
                obs_steps=np.arange(summary.steps),
                obs=self._observations(demo, summary.steps),
            )

    def restore(self, name: str, summary: Summary, store: Store) -> None:
        """Put an exported episode back as it was, without the rows that were filled in."""
        buffer = io.BytesIO()
        with self._open() as file, h5py.File(buffer, "w") as copy:
            demo, observed = file[name], file[name]["obs_steps"][()]
            obs = {
                key: rows[()] if len(rows) == len(observed) else rows[observed]
                for key, rows in demo["obs"].items()
            }
            copy_episode(demo, copy.create_group(DEMO), obs)
            copy[DEMO].attrs[ATTRIBUTES["index"]], copy["data"].attrs["total"] = summary.index, summary.steps
        store.keep(summary, buffer)

    def scene(self, name: str) -> str | None:
        """The MuJoCo model that the episode was recorded in."""
        with self._open() as file:
            return attribute(file[name], "model_file")

    @contextlib.contextmanager
    def _open(self) -> Iterator[h5py.File]:
        try:
            with h5py.File(self.path, "r", locking=False) as file:
                yield file
        except OSError as error:
            raise UsageError(f"{self.path} {_fault(self.path, error)}") from error
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise UsageError(
                f"{self.path} is damaged, or not laid out as robomimic's files: {error}"
            ) from error

    def _demos(self, file: h5py.File, split: str | None) -> list[h5py.Group]:
        if "data" not in file:
            raise UsageError(
                f"{self.path} holds no episodes: it has no 'data' group, as robomimic's files do"
            )
        demos = [demo for part in ("data", UNUSABLE) for demo in file.get(part, {}).values()]
        demos = [demo for demo in demos if isinstance(demo, h5py.Group)]
        if split is not None:
            if not file.get("mask"):
                raise UsageError(f"{self.path} has no splits; leave out --split")
            if split not in list(file["mask"]):
                raise unknown(f"split of {self.path}:", split, file["mask"])
            wanted = {f"/data/{name}" for name in file["mask"][split].asstr()[()]}
            demos = [demo for demo in demos if demo.name in wanted]
        if not demos:
            raise UsageError(f"{self.path} holds no episodes")
        return sorted(demos, key=lambda demo: [int(number) for number in re.findall(r"\d+", demo.name)])

    def _check(self, demo: h5py.Group) -> None:
        """Lengths come from the arrays: `total` and `num_samples` are often wrong."""
        where, actions = f"{self.path}: {demo.name}", demo.get("actions")
        if not isinstance(actions, h5py.Dataset):
            raise UsageError(f"{where} has no actions")
        if actions.ndim != 2:
            raise UsageError(f"{where} has actions of shape {actions.shape}, not steps × size")
        arrays = _arrays(demo.get("obs", {})) | ({"states": demo["states"]} if _has_states(demo) else {})
        if actions.nbytes + sum(array.nbytes for array in arrays.values()) > LARGEST_EPISODE:
            raise UsageError(f"{where} is over the limit of {LARGEST_EPISODE >> 30} GB an episode")
        if not np.isfinite(actions[()]).all():
            raise UsageError(f"{where} has actions that are not finite")
        for key, array in arrays.items():  # One more row is what followed the last action.
            if len(array) - len(actions) not in (0, 1) and "obs_steps" not in demo:
                raise UsageError(f"{where} has {len(actions)} actions, but {len(array)} rows of {key}")
            if key != "states" and _usable(array) and array.ndim <= 2 and not np.isfinite(array[()]).all():
                raise UsageError(f"{where} has values under obs/{key} that are not finite")
        self.left_out |= {key for key in demo.get("obs", ()) if key not in arrays or not _usable(arrays[key])}

    def _summary(self, demo: h5py.Group, index: int) -> Summary:
        header = self.header
        if header.dialect == "ctxrl":
            values = {name: attribute(demo, key) for name, key in ATTRIBUTES.items() if key in demo.attrs}
            fresh = {"official_start": None} if values["official_start"] == FRESH_LAYOUT else {}
            return SUMMARY.validate_python(values | fresh)
        # `rewards` and `dones` prove nothing: writers force their last entries, or shape them.
        stated = attribute(demo, "success")
        outcome: Outcome = "success" if stated == 1 else "failure" if stated == 0 else "unknown"
        instruction = episode_instruction(demo) or header.instruction
        convention = header.action_convention or f"{self.action_size} numbers for {header.tasks[0]}"
        steps = len(demo["actions"]) - header.shift
        return imported_summary(header.tasks[0], index, instruction, outcome, steps, convention)

    def _observations(self, demo: h5py.Group, steps: int) -> Arrays:
        arrays = {key: array for key, array in _arrays(demo.get("obs", {})).items() if _usable(array)}
        obs = {}
        if self.header.dialect == "libero" and "ee_ori" in arrays:
            obs["robot0_eef_quat"] = quaternions(arrays["ee_ori"][:steps])
            # The rest restates these, or is nothing that LIBERO's environment shows a policy.
            arrays = {LIBERO_KEYS[key]: array for key, array in arrays.items() if key in LIBERO_KEYS}
        for key, array in arrays.items():
            if array.ndim == 4:
                name = key if is_image(key) else f"{key.removesuffix('_rgb')}_image"
                obs[name] = array[:steps][:, ::-1] if self.header.upside_down else array[:steps]
            else:
                obs[key] = array[:steps].reshape(steps, -1)
        return obs


def _fault(path: Path, error: OSError) -> str:
    try:
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
    except OSError as reason:
        return f"cannot be read: {reason.strerror}"
    if start == LFS_POINTER:
        return "is a Git LFS pointer, not the data; run 'git lfs pull' in its repository"
    if not start:
        return "is empty; copy or download it again"
    if not h5py.is_hdf5(path):
        return "is not an HDF5 file"
    return f"is truncated or damaged; copy or download it again ({error})"


def _arrays(group: h5py.Group) -> dict[str, h5py.Dataset]:
    return {key: array for key, array in group.items() if isinstance(array, h5py.Dataset)}


def _has_states(demo: h5py.Group) -> bool:
    """Isaac Lab nests groups there, and real robots' files leave it empty."""
    states = demo.get("states")
    return isinstance(states, h5py.Dataset) and states.ndim == 2 and len(states) > 0


def _usable(array: h5py.Dataset) -> bool:
    if array.ndim <= 2:
        return array.dtype.kind in "biuf" and not is_image(array.name)
    return array.shape[3:] == (3,) and array.dtype == np.uint8


def quaternions(rotations: np.ndarray) -> np.ndarray:
    """xyzw, from axis-angle. robosuite's angle runs to 2π, so the sign comes back too."""
    angles = np.linalg.norm(rotations, axis=1, keepdims=True)
    return np.hstack([rotations * np.sinc(angles / (2 * np.pi)) / 2, np.cos(angles / 2)])
