"""The episode store: a directory with one robomimic-style HDF5 file per episode."""

import contextlib
import dataclasses
import io
import re
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from ctxrl.core.episode import Episode, Summary, derive_seed
from ctxrl.core.errors import UsageError
from ctxrl.core.files import atomic
from ctxrl.core.protocols import is_image

DEMO = "data/demo_0"
RENAMED = {"index": "episode", "steps": "num_samples"}
ATTRIBUTES = {field.name: RENAMED.get(field.name, field.name) for field in dataclasses.fields(Summary)}
FRESH_LAYOUT = -1  # HDF5 has no None.


class Store:
    def __init__(self, artifact_path: Path) -> None:
        self.directory = artifact_path / "episodes"

    def files(self) -> list[Path]:
        return sorted(self.directory.glob("[!.]*.h5"))

    def summaries(self) -> list[Summary]:
        return [_read_summary(path) for path in self.files()]

    def find(self, task: str, index: int) -> Summary | None:
        path = self._path(task, index)
        return _read_summary(path) if path.exists() else None

    def add(self, episode: Episode) -> None:
        # Built in memory: HDF5 then needs no file locks, and a full disk is a plain OSError.
        buffer = io.BytesIO()
        with h5py.File(buffer, "w") as file:
            _write(file.create_group(DEMO), episode)
            file["data"].attrs["total"] = episode.summary.steps
        with atomic(self._path(episode.summary.task, episode.summary.index)) as temporary:
            temporary.write_bytes(buffer.getbuffer())

    def read(self, summary: Summary, images: bool = False) -> Episode:
        with _open(self._path(summary.task, summary.index)) as demo:
            return Episode(
                summary=summary,
                init_state=demo.attrs["init_state"],
                actions=demo["actions"][()],
                states=demo["states"][()],
                obs_steps=demo["obs_steps"][()],
                obs={key: rows[()] for key, rows in demo["obs"].items() if images or not is_image(key)},
                decisions={key: rows[()] for key, rows in demo["decisions"].items()},
                captions=list(demo["captions"].asstr()[()]) if "captions" in demo else [],
            )

    def _path(self, task: str, index: int) -> Path:
        readable = re.sub(r"\W+", "-", task, flags=re.ASCII)[:60]
        return self.directory / f"{readable}-{derive_seed(task):08x}-{index:06d}.h5"


@contextlib.contextmanager
def _open(path: Path) -> Iterator[h5py.Group]:
    try:
        # Files never change in place, and many NFS mounts cannot lock.
        with h5py.File(path, "r", locking=False) as file:
            yield file[DEMO]
    except (OSError, KeyError) as error:
        raise UsageError(f"cannot read the episode {path}: {error}") from error


def _read_summary(path: Path) -> Summary:
    with _open(path) as demo:
        values = {name: np.asarray(demo.attrs[attribute]).item() for name, attribute in ATTRIBUTES.items()}
    if values["official_start"] == FRESH_LAYOUT:
        values["official_start"] = None
    return Summary(**values)


def _write(demo: h5py.Group, episode: Episode) -> None:
    summary = episode.summary
    for name, attribute in ATTRIBUTES.items():
        value = getattr(summary, name)
        demo.attrs[attribute] = FRESH_LAYOUT if value is None else value
    demo.attrs["init_state"] = episode.init_state

    last = np.arange(summary.steps) == summary.steps - 1
    demo["actions"], demo["states"], demo["obs_steps"] = episode.actions, episode.states, episode.obs_steps
    demo["rewards"], demo["dones"] = last * float(summary.success), last.astype(np.uint8)
    if episode.captions:
        demo.create_dataset("captions", data=episode.captions, dtype=h5py.string_dtype())
    for name, arrays in (("obs", episode.obs), ("decisions", episode.decisions)):
        group = demo.create_group(name)
        for key, rows in arrays.items():
            if is_image(key):  # One chunk a frame keeps random reads fast.
                group.create_dataset(key, data=rows, chunks=(1, *rows.shape[1:]), compression=1)
            else:
                group[key] = rows
