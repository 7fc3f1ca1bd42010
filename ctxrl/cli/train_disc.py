import dataclasses
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from ctxrl.cli.options import POSITIONAL, RunOptions, SensingOptions, Text
from ctxrl.core.settings import DiscriminatorSettings, setting

if TYPE_CHECKING:
    from ctxrl.core.rewards.heldout import Trace

log = logging.getLogger(__name__)

HELDOUT, PLOT = "heldout.json", "reward.png"
SCORES = (
    "on {heldout_episodes} held-out episodes: AUC {heldout_auc:.3f} (the time alone, {time_only_auc:.3f}), "
    "calibration error {calibration_error:.2f}, {clipped_share:.0%} of steps clipped"
)


class Options(DiscriminatorSettings, SensingOptions, RunOptions):
    stores: Annotated[list[Text], POSITIONAL] = setting(
        [], "Stores to learn from. - reads paths from standard input."
    )


def run(options: Options) -> dict[str, Any]:
    """Train the discriminator that turns successes and failures into a dense reward."""
    from ctxrl.cli.stores import open_stores, read_episodes, require_frames_for

    stores = open_stores(options.stores)

    from ctxrl.backends.vision import choose_encoder
    from ctxrl.core.rewards.heldout import require_successes, train_discriminator
    from ctxrl.core.vision import compact
    from ctxrl.datasets.artifact import produce
    from ctxrl.datasets.lineage import frame_side, learnable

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


def _write_traces(folder: Path, traces: list["Trace"], options: Options) -> None:
    import torch

    from ctxrl.cli.pages import charts
    from ctxrl.core.files import atomic, write_json
    from ctxrl.core.rewards.svm import shaped

    records = [dataclasses.asdict(trace) for trace in traces]
    write_json(folder / HELDOUT, records)
    bonuses = [record | {"bonus": shaped(torch.tensor(record["logits"]), options)} for record in records]
    with atomic(folder / PLOT) as temporary:
        temporary.write_bytes(charts.drawn(charts.reward_traces(bonuses, "bonus", "bonus"), "png"))
