"""Writing episodes as a LeRobot dataset, in its format v3.0."""

import io
import json
import math
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from ctxrl.core.episode import Episode
from ctxrl.core.files import atomic, write_json
from ctxrl.core.nets.vision import is_proprioception
from ctxrl.core.protocols import Arrays, is_image

Statistics = dict[str, np.ndarray]

PART = "chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
FILES_PER_CHUNK = 1000
FILE_MEGABYTES = 100
QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
QUANTILE_ROWS = 200_000  # A longer dataset's quantiles come from a sample of about this size.
PIXELS_PER_FRAME = 64  # Sampled for a camera's statistics.
# LeRobot finds a task's text in the index of a pandas table.
TASK_COLUMN = {"name": "task", "pandas_type": "unicode", "numpy_type": "object", "metadata": None}
TASKS_AS_INDEX = {"pandas": json.dumps({"index_columns": ["task"], "columns": [TASK_COLUMN]})}


def write_lerobot(path: Path, episodes: Iterable[tuple[Episode, Arrays]], steps: int, fps: int) -> None:
    """Each episode comes with its observations at every step. `steps` is their total."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as scratch:
        dataset = _Dataset(Path(scratch, "dataset"), steps, fps)
        for episode, obs in episodes:
            dataset.add(episode, obs)
        dataset.finish()
        dataset.root.rename(path)


class _Dataset:
    def __init__(self, root: Path, steps: int, fps: int) -> None:
        self.root, self._fps = root, fps
        self._sampled_share, self._rng = QUANTILE_ROWS / steps, np.random.default_rng(0)
        self._episodes = self._frames = self._files = self._unwritten_bytes = 0
        self._tasks: dict[str, int] = {}
        self._features: dict[str, Any] = {}
        self._totals: dict[str, Statistics] = {}
        self._samples: dict[str, list[np.ndarray]] = defaultdict(list)
        self._unwritten: list[tuple[pa.Table, dict[str, Any]]] = []

    def add(self, episode: Episode, obs: Arrays) -> None:
        summary, frames = episode.summary, np.arange(episode.summary.steps)
        last, names = frames == frames[-1], _state_names(obs)
        columns = {
            **{f"observation.images.{key.removesuffix('_image')}": obs[key] for key in obs if is_image(key)},
            **{name: np.hstack([obs[key] for key in keys], dtype=np.float32) for name, keys in names.items()},
            "action": episode.actions.astype(np.float32),
            "next.reward": (last & summary.success).astype(np.float32),
            "next.success": last & summary.success,
            "next.done": last,
            "timestamp": (frames / self._fps).astype(np.float32),
            "frame_index": frames,
            "episode_index": np.full(len(frames), self._episodes),
            "index": self._frames + frames,
            "task_index": np.full(len(frames), self._tasks.setdefault(summary.prompt, len(self._tasks))),
        }
        self._features = {name: _feature(rows) for name, rows in columns.items()}
        for name, keys in names.items():
            self._features[name]["names"] = [f"{key}.{n}" for key in keys for n in range(obs[key].shape[1])]
        record = {
            "episode_index": self._episodes,
            "tasks": [summary.prompt],
            "length": summary.steps,
            "dataset_from_index": self._frames,
            "dataset_to_index": self._frames + summary.steps,
            **{
                f"{kind}/{key}": place
                for kind in ("data", "meta/episodes")
                for key, place in self._part().items()
            },
            "outcome": summary.outcome,
        }
        for name, rows in columns.items():
            record |= {f"stats/{name}/{key}": value for key, value in self._measure(name, rows).items()}
        table = pa.table({name: _column(rows) for name, rows in columns.items()})
        self._unwritten.append((table, record))
        self._episodes, self._frames = self._episodes + 1, self._frames + summary.steps
        self._unwritten_bytes += table.nbytes
        if self._unwritten_bytes > FILE_MEGABYTES * 2**20 or len(self._unwritten) == FILES_PER_CHUNK:
            self._flush()

    def finish(self) -> None:
        if self._unwritten:
            self._flush()
        tasks = pa.table({"task_index": list(self._tasks.values()), "task": list(self._tasks)})
        self._write("meta/tasks.parquet", [tasks.replace_schema_metadata(TASKS_AS_INDEX)])
        statistics = {
            name: self._listed(name, total | _quantiles(np.concatenate(self._samples[name])))
            for name, total in self._totals.items()
        }
        write_json(self.root / "meta/stats.json", statistics)
        info = {
            "codebase_version": "v3.0",
            "robot_type": None,
            "total_episodes": self._episodes,
            "total_frames": self._frames,
            "total_tasks": len(self._tasks),
            "chunks_size": FILES_PER_CHUNK,
            "data_files_size_in_mb": FILE_MEGABYTES,
            "video_files_size_in_mb": FILE_MEGABYTES,
            "fps": self._fps,
            "splits": {"train": f"0:{self._episodes}"},
            "data_path": f"data/{PART}",
            "video_path": None,
            "features": self._features,
        }
        write_json(self.root / "meta/info.json", info)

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

    def _part(self) -> dict[str, int]:
        return dict(zip(("chunk_index", "file_index"), divmod(self._files, FILES_PER_CHUNK), strict=True))

    def _flush(self) -> None:
        tables, records = zip(*self._unwritten, strict=True)
        self._write(f"data/{PART.format(**self._part())}", tables)
        self._write(f"meta/episodes/{PART.format(**self._part())}", [pa.Table.from_pylist(list(records))])
        self._files, self._unwritten, self._unwritten_bytes = self._files + 1, [], 0

    def _write(self, name: str, row_groups: Sequence[pa.Table]) -> None:
        with (
            atomic(self.root / name) as temporary,
            pq.ParquetWriter(temporary, row_groups[0].schema) as writer,
        ):
            for table in row_groups:
                writer.write_table(table)


def _state_names(obs: Arrays) -> dict[str, list[str]]:
    """LeRobot's policies read one vector for the robot, and one for the rest of the scene."""
    names = defaultdict(list)
    for key in sorted(key for key in obs if not is_image(key)):
        names["observation.state" if is_proprioception(key) else "observation.environment_state"].append(key)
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
