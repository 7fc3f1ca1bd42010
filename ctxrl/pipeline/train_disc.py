"""Train the discriminator that turns successes and failures into a dense reward."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import torch

from ctxrl.backends.vision import choose_encoder
from ctxrl.core.files import atomic, write_json
from ctxrl.core.methods.svm.heldout import Trace, require_successes, train_discriminator
from ctxrl.core.methods.svm.reward import shaped
from ctxrl.core.nets.vision import compact
from ctxrl.datasets.artifact import HELDOUT, produce
from ctxrl.datasets.lineage import frame_side, learnable
from ctxrl.pipeline.commands import TrainDiscOptions
from ctxrl.pipeline.store_import import open_or_import
from ctxrl.pipeline.stores import read_episodes, require_frames_for
from ctxrl.reports import charts

log = logging.getLogger(__name__)

PLOT = "reward.png"
SCORES = (
    "on {heldout_episodes} held-out episodes: AUC {heldout_auc:.3f} (the time alone, {time_only_auc:.3f}), "
    "calibration error {calibration_error:.2f}, {clipped_share:.0%} of steps clipped"
)


def train_disc(options: TrainDiscOptions) -> dict[str, Any]:
    stores = [open_or_import(path) for path in options.stores]

    encoder = choose_encoder(options.image_encoder, bool(frame_side(stores)), options.device)
    require_frames_for(options, bool(encoder))
    # Each episode's frames are dropped as soon as they are encoded.
    stream = read_episodes(learnable(stores), bool(encoder), options.proprioception)
    episodes = [compact(episode, encoder) for episode in stream]
    require_successes(episodes)
    settings = options.recorded(task=list(dict.fromkeys(episode.summary.task for episode in episodes)))
    with produce(
        options.out, "train-disc", "discriminator", settings, {"store": stores}, "updates"
    ) as artifact:
        if (results := artifact.manifest.results) is not None:
            return artifact.finish(results)
        discriminator, traces, results = train_discriminator(episodes, encoder, options, options.seed)
        discriminator.save(artifact.path)
        _write_traces(artifact.path, traces, options)
        if results["heldout_auc"] is not None:
            log.info(SCORES.format(**results))
            log.info("the reward along them: %s", artifact.path / PLOT)
        return artifact.finish(results)


def _write_traces(folder: Path, traces: list[Trace], options: TrainDiscOptions) -> None:
    records = [dataclasses.asdict(trace) for trace in traces]
    write_json(folder / HELDOUT, records)
    bonuses = [record | {"bonus": shaped(torch.tensor(record["logits"]), options)} for record in records]
    with atomic(folder / PLOT) as temporary:
        temporary.write_bytes(charts.drawn(charts.reward_traces(bonuses, "bonus", "bonus"), "png"))
