"""Write a store as one robomimic file, or as a LeRobot dataset."""

import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ctxrl.backends.sims.revisit import between_observations, can_revisit, with_frames
from ctxrl.backends.workers.local import LocalWorkers
from ctxrl.core.episode import Episode, Summary
from ctxrl.core.errors import UsageError
from ctxrl.core.evaluation import tally
from ctxrl.core.protocols import Arrays
from ctxrl.core.utils.progress import progress
from ctxrl.datasets.artifact import Artifact, new_run_path
from ctxrl.datasets.lerobot import require_pyarrow
from ctxrl.datasets.lineage import open_store, require_one_convention
from ctxrl.datasets.robomimic import usable, write_robomimic
from ctxrl.datasets.store import Store
from ctxrl.pipeline.commands import StoreExportOptions
from ctxrl.pipeline.dataset_folders import to_libero_keys

log = logging.getLogger(__name__)


def store_export(options: StoreExportOptions) -> dict[str, Any]:
    store = open_store(Artifact.open(options.store))
    default = new_run_path("export").with_suffix(".hdf5" if options.format == "robomimic" else "")
    out = (options.out or default).expanduser().resolve()
    if options.format == "robomimic" and (options.fps or out.suffix.lower() not in (".hdf5", ".h5")):
        raise UsageError(
            "a robomimic file ends in .hdf5 and takes no --fps; for a folder, give --format lerobot"
        )
    if out.exists():
        raise UsageError(f"{out} exists; choose a new name for --out")
    summaries = [summary for summary in store.summaries() if summary.success or not options.successes]
    if not any(map(usable, summaries)):
        raise UsageError(
            f"{store.directory.parent} holds no {'successes' if options.successes else 'episodes'}"
        )
    require_one_convention(summaries)
    if any(summary.evaluation for summary in summaries):
        log.warning(
            "these episodes begin at the official start states: a policy trained on them cannot be scored"
        )

    if options.format == "robomimic":
        robosuite = all(can_revisit(summary.task) for summary in summaries if usable(summary))
        write_robomimic(out, store, _every_step(store, summaries, options), robosuite)
    else:
        require_pyarrow()
        from ctxrl.datasets.lerobot.writing import write_lerobot

        summaries = list(filter(usable, summaries))
        steps, fps = sum(summary.steps for summary in summaries), options.fps or _rate(summaries[0])
        write_lerobot(out, _every_step(store, summaries, options), steps, fps, options.lerobot_version)
    counts = tally(summaries)
    return {"path": str(out)} | {key: counts[key] for key in ("episodes", "steps", "successes")}


def _rate(summary: Summary) -> int:
    if not (stated := re.search(r"(?<![\d.])(\d+) Hz", summary.action_convention)):
        raise UsageError(
            f"{summary.action_convention!r} does not say how many steps make a second; give --fps"
        )
    return int(stated[1])


def _every_step(
    store: Store, summaries: Sequence[Summary], options: StoreExportOptions
) -> Iterator[tuple[Episode, Arrays]]:
    """Both formats need an observation at every step, and the same ones in every episode."""
    layout = None
    with LocalWorkers(1) as simulator, progress("episodes", len(summaries)) as update:
        for done, summary in enumerate(summaries, 1):
            episode = with_frames(store.read(summary, images=True), simulator)
            obs = episode.obs
            if usable(summary):
                shapes = {key: rows.shape[1:] for key, rows in obs.items()}
                if shapes != (layout := shapes if layout is None else layout):
                    raise UsageError(f"an export needs one set of observations, not {layout} and {shapes}")
                latest = episode.obs_steps.searchsorted(range(summary.steps), "right") - 1
                obs = {key: rows[latest] for key, rows in obs.items()}
                unseen = episode.obs_steps[latest] != range(summary.steps)
                if unseen.any() and options.fill == "simulate":
                    for key, rows in between_observations(episode, unseen, simulator).items():
                        obs[key][unseen] = rows
            yield episode, to_libero_keys(obs) if options.libero_keys else obs
            update(done, "")
