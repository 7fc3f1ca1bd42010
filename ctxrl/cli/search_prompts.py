import dataclasses
import logging
from typing import Any

from ctxrl.cli.options import RolloutOptions, Text
from ctxrl.core.settings import SearchSettings, setting

log = logging.getLogger(__name__)


class Options(SearchSettings, RolloutOptions):
    vlm: Text = setting("offline", "Who proposes prompts. offline recombines words, and is not a VLM.")
    training_text: bool = setting(
        True, "Let the proposer see the policy's training instructions and captions."
    )


def run(options: Options) -> dict[str, Any]:
    """Find wordings under which a frozen policy succeeds."""
    from ctxrl.backends.vlms import load_supervisor
    from ctxrl.cli.wiring import set_up
    from ctxrl.core.evaluation import score
    from ctxrl.core.prompts.search import pool, search, trials
    from ctxrl.datasets.artifact import produce

    setup = set_up(options)
    policy = setup.served_policy("follow a prompt")
    supervisor = load_supervisor(options.vlm, policy.instructions if options.training_text else ())
    with (
        produce(options.out, "search-prompts", "store", setup.settings, setup.parents, "rounds") as artifact,
        setup.rollouts(artifact) as rollouts,
    ):
        played = []
        for task in setup.tasks:
            log.info("searching for %s", task.name)
            found = search(task, policy, supervisor, rollouts, options, options.seed)
            if not any(summary.success for summary in found):
                log.warning("no prompt succeeded in %d episodes; a larger --rounds carries on", len(found))
            played += found
        history, totals = trials(played), score(played)
        return artifact.finish(
            {
                "pool": [dataclasses.asdict(trial) for trial in pool(history)],
                "tried": [dataclasses.asdict(trial) for trial in history],
                **{key: totals[key] for key in ("env_steps", "episodes", "successes", "errors")},
            }
        )
