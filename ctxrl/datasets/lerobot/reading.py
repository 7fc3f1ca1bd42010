"""Reading a LeRobot dataset as episodes, with one part of one table in memory at a time."""

import contextlib
import functools
import io
import json
import math
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import imageio_ffmpeg
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from ctxrl.core.episode import Episode, Outcome, Summary
from ctxrl.core.errors import UsageError
from ctxrl.core.files import digest_of, read_json
from ctxrl.core.protocols import Arrays
from ctxrl.datasets.dialects import Header
from ctxrl.datasets.lerobot import IMAGES, INFO, NOTED, NOTES, SCENE, STATE
from ctxrl.datasets.recordings import LARGEST_EPISODE, imported_summary, stateless_episode

VERSIONS = ("v2.0", "v2.1", "v3.0")
SUCCESS = "next.success"
STATE_KEYS = {STATE: "robot_state", "state": "robot_state", SCENE: "environment_state"}


@dataclass
class _Place:
    """Where an episode lies."""

    task: int = 0
    steps: int = 0
    success: bool = False
    rows: list[tuple[Path, int, np.ndarray]] = field(default_factory=list)  # A file, its row group, and rows.
    videos: dict[str, tuple[Path, float]] = field(default_factory=dict)  # By feature: a file, and its second.


class LerobotFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._info = path, read_json(path / INFO)
        self._row_group = functools.lru_cache(1)(
            lambda file, group: pq.ParquetFile(file).read_row_group(group)
        )
        with self._reading():
            if (version := self._info["codebase_version"]) not in VERSIONS:
                raise UsageError(
                    f"{path} is in LeRobot's format {version}, and ctxrl reads {', '.join(VERSIONS)}"
                )
            self._features: dict[str, Any] = self._info["features"]
            self.fps: float = self._info["fps"]
            self._sort_features()
            self._places = self._find_rows()
            prompts = self._read_v3() if version == "v3.0" else self._read_v2()
            notes = read_json(path / NOTES) if (path / NOTES).exists() else {}
            task = f"imported/{path.resolve().name}"
            self.header = Header(
                "lerobot", (task,), action_convention=notes.get("action_convention"), panda=False
            )
            self.summaries = dict(self._summaries(prompts, notes))
            videos = {file for place in self._places.values() for file, _ in place.videos.values()}
            self.digest = digest_of([*sorted(path.glob("meta/*.*")), *self._tables(), *sorted(videos)])

    def read(self, name: str, summary: Summary) -> Episode:
        place = self._places[int(name)]
        with self._reading():
            table = pa.concat_tables(
                self._row_group(file, group).take(rows) for file, group, rows in place.rows
            )
            obs: Arrays = {}
            for feature in self._vectors:
                obs |= self._named_parts(feature, _numbers(table[feature]))
            for feature, key in zip(self._camera_features, self.cameras, strict=True):
                if feature in place.videos:
                    obs[key] = self._video(*place.videos[feature], self._frame_shape(feature), place.steps)
                else:
                    obs[key] = np.stack([_picture(each["bytes"]) for each in table[feature].to_pylist()])
            return stateless_episode(summary, _numbers(table[self._action]), obs)

    def size_of(self, key: str) -> int:
        return sum(
            math.prod(self._features[name]["shape"]) for name in self._vectors if STATE_KEYS.get(name) == key
        )

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, LookupError, TypeError, ValueError, pa.ArrowException) as error:
            raise UsageError(
                f"{self.path} is damaged or incomplete, as a LeRobot dataset: {error}"
            ) from error

    def _sort_features(self) -> None:
        features = self._features
        self._action = "actions" if "actions" in features else "action"  # The first is openpi's.
        self.action_size: int = math.prod(features[self._action]["shape"])
        pictures = [name for name in features if features[name]["dtype"] in ("image", "video")]
        self._camera_features = [
            name for name in pictures if 3 in features[name]["shape"] and "depth" not in name
        ]
        self.cameras = [
            f"{_key(name.removeprefix(IMAGES)).removesuffix('_image')}_image"
            for name in self._camera_features
        ]
        observed = [
            name for name in features if name.startswith("observation.") or name in ("state", *pictures)
        ]
        self._vectors = [
            name
            for name in observed
            if "float" in features[name]["dtype"] and len(features[name]["shape"]) == 1
        ]
        self.left_out = {*observed} - {*self._vectors, *self._camera_features}

    def _tables(self) -> list[Path]:
        return sorted(self.path.glob("data/*/[!.]*.parquet"))

    def _find_rows(self) -> dict[int, _Place]:
        """From the tables themselves, which LeRobot's tools keep right more often than their lists."""
        places: dict[int, _Place] = defaultdict(_Place)
        numeric = [self._action, *self._vectors]
        columns = ["episode_index", "task_index", *numeric, *[SUCCESS] * (SUCCESS in self._features)]
        for path in self._tables():
            file = pq.ParquetFile(path)
            for group in range(file.num_row_groups):
                table = file.read_row_group(group, columns)
                for name in (name for name in numeric if not np.isfinite(_numbers(table[name])).all()):
                    raise UsageError(f"{path} has values under {name} that are not finite")
                episodes, tasks = (_numbers(table[name])[:, 0] for name in columns[:2])
                won = _numbers(table[SUCCESS])[:, 0] if SUCCESS in columns else np.zeros(len(table))
                for rows in (
                    np.split(np.arange(len(table)), np.flatnonzero(np.diff(episodes)) + 1)
                    if len(table)
                    else ()
                ):
                    place = places[int(episodes[rows[0]])]
                    place.task = place.task if place.steps else int(tasks[rows[0]])
                    place.steps, place.success = (
                        place.steps + len(rows),
                        place.success or bool(won[rows].any()),
                    )
                    place.rows.append((path, group, rows))
        if not places or len(places) < self._info["total_episodes"]:
            total = self._info["total_episodes"]
            raise UsageError(f"{self.path} holds {len(places)} of its {total} episodes; download the rest")
        frame_bytes = sum(math.prod(self._features[name]["shape"]) for name in self._camera_features)
        if frame_bytes * max(place.steps for place in places.values()) > LARGEST_EPISODE:
            raise UsageError(f"{self.path} is over the limit of {LARGEST_EPISODE >> 30} GB an episode")
        return dict(sorted(places.items()))

    def _filmed(self) -> list[str]:
        return [name for name in self._camera_features if self._features[name]["dtype"] == "video"]

    def _read_v2(self) -> dict[int, str]:
        """Finds each episode's videos, and returns the prompts."""
        for number, place in self._places.items():
            where = {"episode_chunk": number // self._info["chunks_size"], "episode_index": number}
            for name in self._filmed():
                place.videos[name] = self.path / self._info["video_path"].format(video_key=name, **where), 0
        lines = (self.path / "meta/tasks.jsonl").read_bytes().splitlines()
        return {each["task_index"]: each["task"] for each in map(json.loads, filter(None, lines))}

    def _read_v3(self) -> dict[int, str]:
        parts = ("chunk_index", "file_index", "from_timestamp")
        columns = ["episode_index", *(f"videos/{name}/{part}" for name in self._filmed() for part in parts)]
        for path in self.path.glob("meta/episodes/*/[!.]*.parquet"):
            for record in pq.read_table(path, columns=columns).to_pylist():
                for name in self._filmed():
                    chunk, file, second = (record[f"videos/{name}/{part}"] for part in parts)
                    video = self._info["video_path"].format(
                        video_key=name, chunk_index=chunk, file_index=file
                    )
                    self._places[record["episode_index"]].videos[name] = self.path / video, second
        tasks = pq.read_table(self.path / "meta/tasks.parquet").to_pydict()
        numbers = tasks.pop("task_index")
        # The text is a pandas index, which has had several names.
        return dict(zip(numbers, tasks.get("task") or next(iter(tasks.values())), strict=True))

    def _summaries(self, prompts: dict[int, str], notes: dict[str, Any]) -> Iterator[tuple[str, Summary]]:
        (task,) = self.header.tasks
        convention = (
            self.header.action_convention or f"{self.action_size} numbers for {task}; {self.fps:g} Hz"
        )
        noted = notes.get("episodes", [])
        for number, place in self._places.items():
            outcome: Outcome = (
                "success" if place.success else "failure" if SUCCESS in self._features else "unknown"
            )
            summary = imported_summary(
                task, number, str(prompts[place.task]), outcome, place.steps, convention
            )
            if len(noted) == len(self._places):  # Otherwise another tool has added or removed some.
                summary = replace(summary, **{key: noted[number][key] for key in NOTED})
            yield str(number), replace(summary, evaluation=notes.get("evaluation", False))

    def _named_parts(self, feature: str, rows: np.ndarray) -> Arrays:
        """ctxrl's export names each entry KEY.NUMBER, so its keys come back."""
        names = self._features[feature].get("names")
        if self.header.action_convention and isinstance(names, list) and len(names) == rows.shape[1]:
            keys = np.array([name.rpartition(".")[0] for name in names])
            return {str(key): rows[:, keys == key] for key in dict.fromkeys(keys)}
        return {STATE_KEYS.get(feature) or _key(feature.removeprefix("observation.")): rows}

    def _frame_shape(self, feature: str) -> tuple[int, ...]:
        shape = self._features[feature]["shape"]
        return tuple(shape) if shape[2] == 3 else (*shape[1:], 3)

    def _video(self, path: Path, second: float, shape: tuple[int, ...], steps: int) -> np.ndarray:
        # Half a frame early, so that rounding cannot skip the first.
        source = (
            "-protocol_whitelist",
            "file",
            "-ss",
            f"{max(0, second - 0.5 / self.fps):.6f}",
            "-i",
            path.absolute(),
        )
        frames = ("-frames:v", steps, "-fps_mode", "passthrough", "-f", "rawvideo", "-pix_fmt", "rgb24", "-")
        command = (imageio_ffmpeg.get_ffmpeg_exe(), "-nostdin", "-v", "error", *source, *frames)
        done = subprocess.run([*map(str, command)], capture_output=True)
        if len(done.stdout) != steps * math.prod(shape):
            reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise UsageError(
                f"{path} does not hold {steps} frames of {list(shape)} from second {second:g}. {reason}"
            )
        return np.frombuffer(done.stdout, np.uint8).reshape(steps, *shape)


def _key(name: str) -> str:
    return re.sub(r"\W", "_", name)


def _numbers(column: pa.ChunkedArray) -> np.ndarray:
    """[rows, size]. LeRobot stores a vector of one as a scalar."""
    values = column.combine_chunks()
    flat = values.flatten() if hasattr(values, "flatten") else values
    return flat.to_numpy(zero_copy_only=False).reshape(len(values), -1 if len(values) else 1)


def _picture(content: bytes) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))
