"""Normalisation statistics: openpi's, LeRobot's, or those of a store."""

from pathlib import Path
from typing import Any

import numpy as np

from ctxrl.backends.hub import locate
from ctxrl.backends.openpi_keys import ACTION_SIZE, STATE_SIZE, state_vector
from ctxrl.backends.policies.pi05 import lerobot
from ctxrl.backends.policies.pi05.files import read_tensors
from ctxrl.backends.policies.pi05.options import Normalisation
from ctxrl.core.errors import UsageError
from ctxrl.core.files import read_json
from ctxrl.core.settings import Settings
from ctxrl.datasets.artifact import MANIFEST, Artifact
from ctxrl.datasets.lineage import training_episodes

OPENPI_FILE, LEROBOT_FILE = "norm_stats.json", "policy_*processor_step_*normalizer*.safetensors"
NEEDED = {"quantile": ("q01", "q99"), "mean_std": ("mean", "std"), "min_max": ("min", "max")}
SIZES = {"state": STATE_SIZE, "actions": ACTION_SIZE}
LEROBOT_KEYS = {"state": "observation.state", "actions": "action"}
OPENPI_EPSILON, LEROBOT_EPSILON = 1e-6, 1e-8
CONSTANT_LIMIT = 5.0
ADVICE = "give stats= a norm_stats.json, another checkpoint's folder or Hub ID, or a store"


class Scaling(Settings):
    """Every normalisation in use is (x − centre) / scale."""

    centre: list[float]
    scale: list[float]

    def normalise(self, values: np.ndarray) -> np.ndarray:
        # A dimension that never varied in training would otherwise reach millions.
        limit = np.where(np.array(self.scale) <= OPENPI_EPSILON, CONSTANT_LIMIT, np.inf)
        return ((values - self.centre) / self.scale).clip(-limit, limit)

    def restore(self, scores: np.ndarray) -> np.ndarray:
        return scores * np.array(self.scale) + self.centre

    def for_openpi(self) -> dict[str, list[float]]:
        """Statistics from which openpi gets this scaling, in either of its modes."""
        centre, scale = np.array(self.centre), np.array(self.scale)
        spread, top = (scale - OPENPI_EPSILON).clip(min=0), centre + scale - OPENPI_EPSILON
        return {
            "mean": self.centre,
            "std": spread.tolist(),
            "q01": (centre - scale).tolist(),
            "q99": top.tolist(),
        }


def action_origin(state: np.ndarray) -> np.ndarray:
    """[batch, 7]: what relative actions are measured from. The gripper's stays absolute."""
    return np.pad(state[:, : ACTION_SIZE - 1], ((0, 0), (0, 1)))


def read_scalings(folder: Path, given: str | None, mode: Normalisation, relative: bool) -> dict[str, Scaling]:
    path = locate(given, (f"*{OPENPI_FILE}", LEROBOT_FILE), "the statistics") if given else folder
    if (path / MANIFEST).is_file():
        table, names = _of_store(path, relative), {}
    elif (path := _find(path)).suffix == ".safetensors":
        table, names = {key: values.double() for key, values in read_tensors(path).items()}, LEROBOT_KEYS
    else:
        table, names = _flattened(read_json(path)), {}
    scalings = {}
    for group, size in SIZES.items():
        first, second = (
            _column(table, f"{names.get(group, group)}.{name}", size, path) for name in NEEDED[mode]
        )
        spread = second if mode == "mean_std" else second - first
        if (spread < 0).any():
            raise UsageError(f"the statistics of the {group} in {path} have a negative spread")
        spread = spread.clip(min=LEROBOT_EPSILON) if names else spread + OPENPI_EPSILON
        centre, scale = (first, spread) if mode == "mean_std" else (first + spread / 2, spread / 2)
        scalings[group] = Scaling(centre=centre.tolist(), scale=scale.tolist())
    return scalings


def _find(path: Path) -> Path:
    if path.is_file():
        return path
    if named := lerobot.statistics_file(path):
        if not named.is_file():
            raise UsageError(f"{path} lacks {named.name}, which its processor names; {ADVICE}")
        return named
    found = sorted(file for depth in range(5) for file in path.glob("*/" * depth + OPENPI_FILE))
    found += sorted(path.glob(LEROBOT_FILE), reverse=True)[:1]  # Its two processors hold the same ones.
    if len({file.read_bytes() for file in found}) > 1:
        first, second = (file.relative_to(path) for file in found[:2])
        raise UsageError(f"{path} holds statistics in both {first} and {second}; choose a file with stats=")
    if not found:
        raise UsageError(f"{path} holds no normalisation statistics; {ADVICE}")
    return found[0]


def _flattened(content: Any) -> dict[str, Any]:
    groups = content.get("norm_stats") if isinstance(content, dict) else None
    return {
        f"{group}.{name}": values
        for group, statistics in (groups.items() if isinstance(groups, dict) else ())
        if isinstance(statistics, dict)
        for name, values in statistics.items()
    }


def _column(table: dict[str, Any], key: str, size: int, path: Path) -> np.ndarray:
    if table.get(key) is None:
        raise UsageError(f"{path} lacks the statistic {key}; {ADVICE}")
    try:
        values = np.array(table[key].tolist() if hasattr(table[key], "tolist") else table[key], np.float64)
    except (TypeError, ValueError):
        values = np.empty(0)
    # Some files are padded to the network's width with zeros. Anything else is another robot's.
    if values.ndim != 1 or len(values) < size or values[size:].any() or not np.isfinite(values).all():
        raise UsageError(f"{key} in {path} is not the {size} finite numbers of LIBERO's robot; {ADVICE}")
    return values[:size]


def _of_store(path: Path, relative: bool) -> dict[str, Any]:
    episodes = training_episodes([Artifact.open(path)], successes_only=True)
    if not episodes:
        raise UsageError(f"{path} holds no successful episodes to take statistics from")
    state = np.concatenate([state_vector(episode.obs) for episode in episodes])
    actions = np.concatenate([episode.actions[episode.obs_steps] for episode in episodes])
    table: dict[str, Any] = {}
    for group, rows in {"state": state, "actions": actions - relative * action_origin(state)}.items():
        levels = np.quantile(rows, [0, 0.01, 0.99, 1], axis=0)
        named = zip(
            ("min", "q01", "q99", "max", "mean", "std"), (*levels, rows.mean(0), rows.std(0)), strict=True
        )
        table |= {f"{group}.{name}": values for name, values in named}
    return table
