"""The episode store: a directory with one robomimic-style HDF5 file per episode."""

import contextlib
import dataclasses
import functools
import io
import json
import re
import uuid
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ctxrl.core.episode import Episode, Images, Label, Summary, derive_seed
from ctxrl.core.errors import UsageError
from ctxrl.core.files import atomic
from ctxrl.core.protocols import Arrays, is_image
from ctxrl.core.utils.frames import LazyFrames

DEMO = "data/demo_0"
RENAMED = {"index": "episode", "steps": "num_samples"}
STORED = [field.name for field in dataclasses.fields(Summary) if field.name != "file"]
ATTRIBUTES = {name: RENAMED.get(name, name) for name in STORED}
FRESH_LAYOUT = -1  # HDF5 has no None.
OPTIONAL = {field.name for field in dataclasses.fields(Summary) if field.default is not dataclasses.MISSING}
COMPRESSING_THREADS = 8


class Store:
    """An episode is known by what its file holds, since files get renamed and copied between stores."""

    def __init__(self, artifact_path: Path) -> None:
        self.directory = artifact_path / "episodes"

    def files(self) -> list[Path]:
        return sorted(self.directory.glob("[!.]*.h5"))

    def summaries(self) -> list[Summary]:
        return [read_summary(path) for path in self.files()]

    def aborted(self) -> list[Summary]:
        return [summary for summary in self._catalog.values() if summary.attempt]

    def find(self, task: str, index: int) -> Summary | None:
        return self._catalog.get((task, index, 0))

    def add(self, episode: Episode) -> None:
        # Built in memory: HDF5 then needs no file locks, and a full disk is a plain OSError.
        buffer = io.BytesIO()
        with h5py.File(buffer, "w") as file:
            _write(file.create_group(DEMO), episode)
            file["data"].attrs["total"] = episode.summary.steps
        self.keep(dataclasses.replace(episode.summary, file=""), buffer)

    def label(self, summary: Summary, label: Label) -> Summary:
        """The file is replaced whole, and keeps each label that it had before."""
        path = self.path(summary)
        old, buffer = read_summary(path), io.BytesIO(path.read_bytes())
        with h5py.File(buffer, "r+") as file:
            demo = file[DEMO]
            earlier = json.loads(demo.attrs.get("earlier_labels", "[]"))
            if old.outcome != "unknown":
                earlier.append({key: getattr(old, key) for key in ("outcome", "labelled_by", "label_model")})
                demo.attrs["earlier_labels"] = json.dumps(earlier)
            new = dataclasses.replace(
                old,
                outcome=label.outcome,
                labelled_by=label.by,
                label_model=label.model,
                corrections=len(earlier),
            )
            _write_summary(demo, new)
            demo["rewards"][-1] = float(new.success)
        self.keep(new, buffer)
        return new

    def read(self, summary: Summary, images: Images = False) -> Episode:
        with _open(path := self.path(summary)) as demo:

            def observations(name: str) -> Arrays:
                return {
                    key: _lazy(path, rows) if images == "lazy" and rows.ndim == 4 else rows[()]
                    for key, rows in demo.get(name, {}).items()
                    if images or not is_image(key)
                }

            return Episode(
                summary=summary,
                init_state=demo.attrs["init_state"],
                actions=demo["actions"][()],
                states=demo["states"][()],
                obs_steps=demo["obs_steps"][()],
                obs=observations("obs"),
                decisions={key: rows[()] for key, rows in demo["decisions"].items()},
                captions=list(demo["captions"].asstr()[()]) if "captions" in demo else [],
                final_obs=observations("final_obs"),
                final_state=demo.get("final_state", np.empty(0))[()],
            )

    def path(self, summary: Summary) -> Path:
        """The file that listed it, or else the one that holds that episode of this run, or would."""
        held = summary if summary.file else self._catalog.get(_key(summary))
        return self.directory / (held.file if held else _usual_name(summary))

    def keep(self, summary: Summary, content: io.BytesIO) -> None:
        path = self.path(summary)
        if not summary.file and _key(summary) not in self._catalog and path.exists():  # It holds another.
            path = path.with_stem(f"{path.stem}-{uuid.uuid4().hex[:8]}")
        with atomic(path) as temporary:
            temporary.write_bytes(content.getbuffer())
        self._catalog[_key(summary)] = dataclasses.replace(summary, file=path.name)

    @functools.cached_property
    def _catalog(self) -> dict[tuple[str, int, int], Summary]:
        """For the run that writes here. Of two files with one number, that with the usual name is its own."""
        listed = sorted(self.summaries(), key=lambda summary: summary.file == _usual_name(summary))
        return {_key(summary): summary for summary in listed}


def _key(summary: Summary) -> tuple[str, int, int]:
    return summary.task, summary.index, summary.attempt


def _usual_name(summary: Summary) -> str:
    readable = re.sub(r"\W+", "-", summary.task, flags=re.ASCII)[:60]
    attempt = f".aborted-{summary.attempt}" if summary.attempt else ""
    return f"{readable}-{derive_seed(summary.task):08x}-{summary.index:06d}{attempt}.h5"


def _lazy(path: Path, frames: h5py.Dataset) -> Any:
    name = frames.name

    def read(rows: np.ndarray) -> np.ndarray:
        with _open(path) as demo:
            stored = demo[name]
            return np.stack([stored[row] for row in rows])

    return LazyFrames([(read, len(frames))], frames.shape[1:])


@contextlib.contextmanager
def _open(path: Path) -> Iterator[h5py.Group]:
    try:
        # Files never change in place, and many NFS mounts cannot lock.
        with h5py.File(path, "r", locking=False) as file:
            yield file[DEMO]
    except (OSError, KeyError) as error:
        raise UsageError(f"cannot read the episode {path}: {error}") from error


def read_summary(path: Path) -> Summary:
    with _open(path) as demo:
        values = {
            name: np.asarray(demo.attrs[attribute]).item()
            for name, attribute in ATTRIBUTES.items()
            if attribute in demo.attrs or name not in OPTIONAL
        }
    if values["official_start"] == FRESH_LAYOUT:
        values["official_start"] = None
    return Summary(**values, file=path.name)


def _write_summary(demo: h5py.Group, summary: Summary) -> None:
    for name, attribute in ATTRIBUTES.items():
        value = getattr(summary, name)
        demo.attrs[attribute] = FRESH_LAYOUT if value is None else value


def _write(demo: h5py.Group, episode: Episode) -> None:
    summary = episode.summary
    _write_summary(demo, summary)
    demo.attrs["init_state"] = episode.init_state

    last = np.arange(summary.steps) == summary.steps - 1
    demo["actions"], demo["obs_steps"] = episode.actions, episode.obs_steps
    # Without frames, states are most of a file. Packing them costs too much where episodes come fast.
    packed = (
        {"compression": 1, "shuffle": True, "chunks": episode.states.shape} if summary.dropped_frames else {}
    )
    demo.create_dataset("states", data=episode.states, **packed)
    demo["rewards"], demo["dones"] = last * float(summary.success), last.astype(np.uint8)
    if episode.captions:
        demo.create_dataset("captions", data=episode.captions, dtype=h5py.string_dtype())
    for name, arrays in (("obs", episode.obs), ("decisions", episode.decisions)):
        group = demo.create_group(name)
        for key, rows in arrays.items():
            if is_image(key):
                _write_frames(group, key, rows)
            else:
                group[key] = rows
    if episode.final_state.size:
        demo["final_state"] = episode.final_state
    for key, values in episode.final_obs.items():
        demo.create_dataset(f"final_obs/{key}", data=values, compression=1 if is_image(key) else None)


def _write_frames(group: h5py.Group, key: str, frames: np.ndarray) -> None:
    """One chunk a frame keeps random reads fast. HDF5 would compress on one core, and fall behind a GPU."""
    stored = group.create_dataset(
        key, frames.shape, frames.dtype, chunks=(1, *frames.shape[1:]), compression=1
    )
    with ThreadPoolExecutor(COMPRESSING_THREADS) as pool:
        for row, chunk in enumerate(pool.map(lambda frame: zlib.compress(frame.tobytes(), 1), frames)):
            stored.id.write_direct_chunk((row, *[0] * (frames.ndim - 1)), chunk)
