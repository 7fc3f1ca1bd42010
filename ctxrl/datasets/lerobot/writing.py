"""Writing episodes as a LeRobot dataset."""

import io
import json
import math
import tempfile
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from ctxrl.core.episode import Episode, Summary
from ctxrl.core.files import atomic, write_json, write_text
from ctxrl.core.nets.vision import is_proprioception
from ctxrl.core.protocols import Arrays, is_image
from ctxrl.datasets.lerobot import IMAGES, INFO, NOTED, NOTES, SCENE, STATE

Statistics = dict[str, np.ndarray]

PART = "chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
EPISODE = "chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
FILES_PER_CHUNK = 1000
FILE_MEGABYTES = 100
QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
QUANTILE_ROWS = 200_000  # A longer dataset's quantiles come from a sample of about this size.
PIXELS_PER_FRAME = 64  # Sampled for a camera's statistics.
# LeRobot finds a task's text in the index of a pandas table.
TASK_COLUMN = {"name": "task", "pandas_type": "unicode", "numpy_type": "object", "metadata": None}
TASKS_AS_INDEX = {"pandas": json.dumps({"index_columns": ["task"], "columns": [TASK_COLUMN]})}


def write_lerobot(
    path: Path, episodes: Iterable[tuple[Episode, Arrays]], steps: int, fps: int, version: str
) -> None:
    """Each episode comes with its observations at every step. `steps` is their total."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as scratch:
        dataset = {"3.0": _Version3, "2.1": _Version2}[version](Path(scratch, "dataset"), steps, fps)
        for episode, obs in episodes:
            dataset.add(episode, obs)
        dataset.finish()
        dataset.root.rename(path)


class _Dataset(ABC):
    def __init__(self, root: Path, steps: int, fps: int) -> None:
        self.root, self._fps = root, fps
        self._sampled_share, self._rng = QUANTILE_ROWS / steps, np.random.default_rng(0)
        self._summaries: list[Summary] = []
        self._frames = 0
        self._tasks: dict[str, int] = {}
        self._features: dict[str, Any] = {}
        self._totals: dict[str, Statistics] = {}
        self._samples: dict[str, list[np.ndarray]] = defaultdict(list)

    def add(self, episode: Episode, obs: Arrays) -> None:
        summary, frames = episode.summary, np.arange(episode.summary.steps)
        last, names = frames == frames[-1], _state_names(obs)
        columns = {
            **{f"{IMAGES}{key.removesuffix('_image')}": obs[key] for key in obs if is_image(key)},
            **{name: np.hstack([obs[key] for key in keys], dtype=np.float32) for name, keys in names.items()},
            "action": episode.actions.astype(np.float32),
            "next.reward": (last & summary.success).astype(np.float32),
            "next.success": last & summary.success,
            "next.done": last,
            "timestamp": (frames / self._fps).astype(np.float32),
            "frame_index": frames,
            "episode_index": np.full(len(frames), len(self._summaries)),
            "index": self._frames + frames,
            "task_index": np.full(len(frames), self._tasks.setdefault(summary.prompt, len(self._tasks))),
        }
        self._features = {name: _feature(rows) for name, rows in columns.items()}
        for name, keys in names.items():
            self._features[name]["names"] = [f"{key}.{n}" for key in keys for n in range(obs[key].shape[1])]
        record = {"episode_index": len(self._summaries), "tasks": [summary.prompt], "length": summary.steps}
        statistics = {name: self._measure(name, rows) for name, rows in columns.items()}
        table = pa.table({name: _column(rows) for name, rows in columns.items()})
        self._keep(table, record | {"outcome": summary.outcome}, statistics)
        self._summaries.append(summary)
        self._frames += summary.steps

    def finish(self) -> None:
        summaries = self._summaries
        info = {
            "robot_type": None,
            "total_episodes": len(summaries),
            "total_frames": self._frames,
            "total_tasks": len(self._tasks),
            "chunks_size": FILES_PER_CHUNK,
            "fps": self._fps,
            "splits": {"train": f"0:{len(summaries)}"},
            "video_path": None,
            "features": self._features,
        }
        write_json(self.root / INFO, self._finish_lists() | info)
        statistics = {
            name: self._listed(name, total | _quantiles(np.concatenate(self._samples[name])))
            for name, total in self._totals.items()
        }
        write_json(self.root / "meta/stats.json", statistics)
        notes = {
            "action_convention": summaries[0].action_convention,
            "evaluation": any(each.evaluation for each in summaries),
            "episodes": [{key: getattr(each, key) for key in NOTED} for each in summaries],
        }
        write_json(self.root / NOTES, notes)

    @abstractmethod
    def _keep(
        self, table: pa.Table, record: dict[str, Any], statistics: dict[str, dict[str, Any]]
    ) -> None: ...

    @abstractmethod
    def _finish_lists(self) -> dict[str, Any]:
        """Returns what this version adds to the dataset's description."""

    def _measure(self, name: str, rows: np.ndarray) -> dict[str, list[Any]]:
        """An episode's statistics, which also join the dataset's."""
        values, share = rows.reshape(len(rows), -1), self._sampled_share
        if rows.ndim == 4:  # Each channel's, from 0 to 1.
            pixels = rows.reshape(-1, 3)
            values = pixels[self._rng.integers(len(pixels), size=len(rows) * PIXELS_PER_FRAME)] / 255
            share /= PIXELS_PER_FRAME
        values = values.astype(np.float64)
        own = {key: getattr(values, key)(axis=0) for key in ("min", "max", "mean", "std")}
        own["count"] = np.array([len(rows)])
        self._totals[name] = _pooled(self._totals[name], own) if name in self._totals else own
        kept = self._rng.permutation(len(values))[: math.ceil(share * len(values))]
        self._samples[name].append(values[kept].astype(np.float32))
        return self._listed(name, own | _quantiles(values))

    def _listed(self, name: str, statistics: Statistics) -> dict[str, list[Any]]:
        shape = (3, 1, 1) if self._features[name]["dtype"] == "image" else -1
        return {
            key: value.reshape(-1 if key == "count" else shape).tolist() for key, value in statistics.items()
        }

    def _write(self, name: str, row_groups: Sequence[pa.Table]) -> None:
        with (
            atomic(self.root / name) as temporary,
            pq.ParquetWriter(temporary, row_groups[0].schema) as writer,
        ):
            for table in row_groups:
                writer.write_table(table)


class _Version3(_Dataset):
    """Many episodes share a file."""

    def __init__(self, root: Path, steps: int, fps: int) -> None:
        super().__init__(root, steps, fps)
        self._files = 0
        self._unwritten: list[tuple[pa.Table, dict[str, Any]]] = []

    def _keep(self, table: pa.Table, record: dict[str, Any], statistics: dict[str, dict[str, Any]]) -> None:
        record |= {"dataset_from_index": self._frames, "dataset_to_index": self._frames + len(table)}
        record |= {
            f"{kind}/{key}": at for kind in ("data", "meta/episodes") for key, at in self._part().items()
        }
        record |= {
            f"stats/{name}/{key}": value for name, own in statistics.items() for key, value in own.items()
        }
        self._unwritten.append((table, record))
        size = sum(held.nbytes for held, _ in self._unwritten)
        if size > FILE_MEGABYTES * 2**20 or len(self._unwritten) == FILES_PER_CHUNK:
            self._flush()

    def _finish_lists(self) -> dict[str, Any]:
        if self._unwritten:
            self._flush()
        tasks = pa.table({"task_index": list(self._tasks.values()), "task": list(self._tasks)})
        self._write("meta/tasks.parquet", [tasks.replace_schema_metadata(TASKS_AS_INDEX)])
        sizes = dict.fromkeys(("data_files_size_in_mb", "video_files_size_in_mb"), FILE_MEGABYTES)
        return {"codebase_version": "v3.0", "data_path": f"data/{PART}", **sizes}

    def _part(self) -> dict[str, int]:
        return dict(zip(("chunk_index", "file_index"), divmod(self._files, FILES_PER_CHUNK), strict=True))

    def _flush(self) -> None:
        tables, records = zip(*self._unwritten, strict=True)
        self._write(f"data/{PART.format(**self._part())}", tables)
        self._write(f"meta/episodes/{PART.format(**self._part())}", [pa.Table.from_pylist(list(records))])
        self._files, self._unwritten = self._files + 1, []


class _Version2(_Dataset):
    """Each episode has a file of its own."""

    def __init__(self, root: Path, steps: int, fps: int) -> None:
        super().__init__(root, steps, fps)
        self._lists: dict[str, list[dict[str, Any]]] = {"episodes": [], "episodes_stats": []}

    def _keep(self, table: pa.Table, record: dict[str, Any], statistics: dict[str, dict[str, Any]]) -> None:
        number = record["episode_index"]
        # Only this tells its reader to decode the frames.
        images = {name: {"_type": "Image"} for name in table.column_names if name.startswith(IMAGES)}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": images}})})
        self._write(
            f"data/{EPISODE.format(episode_chunk=number // FILES_PER_CHUNK, episode_index=number)}", [table]
        )
        self._lists["episodes"].append(record)
        self._lists["episodes_stats"].append({"episode_index": number, "stats": statistics})

    def _finish_lists(self) -> dict[str, Any]:
        tasks = [{"task_index": number, "task": text} for text, number in self._tasks.items()]
        for name, records in (self._lists | {"tasks": tasks}).items():
            write_text(self.root / f"meta/{name}.jsonl", "".join(f"{json.dumps(each)}\n" for each in records))
        chunks = math.ceil(len(self._summaries) / FILES_PER_CHUNK)
        return {
            "codebase_version": "v2.1",
            "data_path": f"data/{EPISODE}",
            "total_videos": 0,
            "total_chunks": chunks,
        }


def _state_names(obs: Arrays) -> dict[str, list[str]]:
    """LeRobot's policies read one vector for the robot, and one for the rest of the scene."""
    names = defaultdict(list)
    for key in sorted(key for key in obs if not is_image(key)):
        names[STATE if is_proprioception(key) else SCENE].append(key)
    return names


def _feature(rows: np.ndarray) -> dict[str, Any]:
    if rows.ndim == 4:
        return {"dtype": "image", "shape": rows.shape[1:], "names": ["height", "width", "channels"]}
    return {"dtype": rows.dtype.name, "shape": rows.shape[1:] or (1,), "names": None}


def _column(rows: np.ndarray) -> pa.Array:
    if rows.ndim == 4:
        kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
        return pa.array([{"bytes": _png(frame)} for frame in rows], kind)
    if rows.size == len(rows):  # LeRobot reads a vector of one as a scalar.
        return pa.array(rows.ravel())
    return pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])


def _png(frame: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "png", compress_level=1)
    return buffer.getvalue()


def _quantiles(values: np.ndarray) -> Statistics:
    return dict(zip(QUANTILES, np.quantile(values, list(QUANTILES.values()), axis=0), strict=True))


def _pooled(first: Statistics, second: Statistics) -> Statistics:
    count = first["count"] + second["count"]
    mean = sum(part["count"] * part["mean"] for part in (first, second)) / count
    squares = sum(part["count"] * (part["std"] ** 2 + (part["mean"] - mean) ** 2) for part in (first, second))
    return {
        "min": np.minimum(first["min"], second["min"]),
        "max": np.maximum(first["max"], second["max"]),
        "mean": mean,
        "std": np.sqrt(squares / count),
        "count": count,
    }
