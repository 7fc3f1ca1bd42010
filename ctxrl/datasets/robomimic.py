"""Writing episodes as one robomimic file."""

import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import h5py
import numpy as np

from ctxrl.core.episode import Episode, Summary
from ctxrl.core.files import atomic
from ctxrl.core.protocols import Arrays
from ctxrl.datasets.dialects import ROBOSUITE
from ctxrl.datasets.store import DEMO, Store

UNUSABLE = "unusable"  # The group of episodes that nothing may learn from. robomimic reads only `data`.
GYM = 2


def usable(summary: Summary) -> bool:
    return summary.steps > 0 and summary.outcome in ("success", "failure", "unknown")


def write_robomimic(
    path: Path, store: Store, episodes: Iterable[tuple[Episode, Arrays]], robosuite: bool
) -> None:
    """Each episode comes with its observations at every step."""
    # Through a Python file, HDF5 needs no locks, and a full disk is a plain OSError.
    with atomic(path) as temporary, temporary.open("w+b") as stream, h5py.File(stream, "w") as file:
        masks, tasks, total = defaultdict(list), set(), 0
        for number, (episode, obs) in enumerate(episodes):
            summary, name = episode.summary, f"demo_{number}"
            demo = file.create_group(f"{'data' if usable(summary) else UNUSABLE}/{name}")
            with h5py.File(store.path(summary), "r", locking=False) as source:
                copy_episode(source[DEMO], demo, obs)
            if not usable(summary):
                continue
            demo.attrs["ep_meta"] = json.dumps({"lang": summary.prompt})
            for key, rows in obs.items():
                # Where nothing was observed after the last action, that row repeats. Its `dones` is 1.
                following = np.concatenate([rows[1:], [episode.final_obs.get(key, rows[-1])]])
                demo.create_dataset_like(f"next_obs/{key}", demo["obs"][key], data=following)
            masks[summary.outcome].append(name.encode())
            tasks.add(summary.task)
            total += summary.steps
        for outcome, names in masks.items():
            file[f"mask/{outcome}"] = np.array(names)
        kind = ROBOSUITE if robosuite else GYM
        arguments = {"env_name": " ".join(sorted(tasks)), "type": kind, "env_kwargs": {}}
        file["data"].attrs.update(total=total, env_args=json.dumps(arguments))


def copy_episode(source: h5py.Group, target: h5py.Group, obs: Arrays) -> None:
    """All of an episode as the store has it, but with other rows of observations."""
    target.attrs.update({name: value for name, value in source.attrs.items() if name != "ep_meta"})
    for part in source.keys() - {"obs", "next_obs"}:
        source.copy(part, target)
    group = target.create_group("obs")
    for key, rows in obs.items():
        if key in source["obs"]:
            group.create_dataset_like(key, source["obs"][key], shape=rows.shape, data=rows)
        else:  # Frames that were drawn again.
            group.create_dataset(key, data=rows, chunks=(1, *rows.shape[1:]), compression=1)
