import logging
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from ctxrl.cli.inputs import FOR_TRAINING, one_input
from ctxrl.cli.options import POSITIONAL, RolloutOptions, Text
from ctxrl.cli.output import score_cells, table
from ctxrl.core.errors import UsageError
from ctxrl.core.settings import FinetuneSettings, VlmSettings, setting, unused_vlm_settings

if TYPE_CHECKING:
    from ctxrl.cli.wiring import Setup
    from ctxrl.core.protocols import Policy
    from ctxrl.datasets.artifact import Artifact

log = logging.getLogger(__name__)

BASE_COPY = ".base"  # In the run's folder, while it trains.


class Options(VlmSettings, FinetuneSettings, RolloutOptions):
    artifact: Annotated[Text | None, POSITIONAL] = setting(
        None, "A discriminator, store or policy to start from. - reads its path from standard input."
    )
    pool: Path | None = setting(None, "A file of prompts to use instead of the search's pool.txt.")
    vlm: Text | None = setting(None, "Who judges progress for --reward gvl: openai:MODEL or hf:MODEL.")
    checkpoints: int = setting(5, "Policies to save along the way, for eval --checkpoints.", ge=0, le=1000)

    @property
    def learns_from_rounds_alone(self) -> bool:
        return (self.algo, self.reward) == ("ppo", "outcome")

    def unused(self) -> dict[str, str]:
        frames = (
            {} if self.learns_from_rounds_alone else {"keep_frames": "where replay reads the frames again"}
        )
        return FinetuneSettings.unused(self) | unused_vlm_settings(self.vlm, self.label_vlm) | frames


def run(options: Options) -> dict[str, Any]:
    """Improve a policy under the original prompt, reusing earlier rollouts."""
    from ctxrl.cli.wiring import set_up
    from ctxrl.core import ranks
    from ctxrl.datasets.artifact import Artifact

    if ranks.count() > 1 and options.algo != "ppo":
        raise UsageError("only PPO runs on several processes; give --algo ppo, or leave out torchrun")
    out = None if ranks.is_helper() else options.out
    options = options.model_copy(update={"device": ranks.own_device(options.device), "out": out})
    source = Artifact.open(one_input(options.artifact, FOR_TRAINING)) if options.artifact else None
    kind = source and source.manifest.kind
    if kind in ("demo", "history") or (kind == "policy" and options.policy):
        raise UsageError(
            f"{options.artifact} is a {kind}; start from a store, a discriminator, or one policy"
        )
    if (options.reward == "gvl") != bool(options.vlm):
        raise UsageError("--reward gvl and --vlm go together: a VLM, such as openai:MODEL, judges progress")
    discriminators = [source.require("discriminator")] if source and kind == "discriminator" else []
    stores = [source] if source and kind == "store" else []
    stores += [store for discriminator in discriminators for store in discriminator.parents("store")]

    from ctxrl.cli.inheritance import completed

    setup = set_up(completed(options, stores, discriminators), source)
    policy = setup.served_policy("be finetuned")
    with ranks.joined(policy.identity):
        if not ranks.is_helper():
            return _finetune(policy, setup, options, stores, discriminators)
        _assist(policy, setup, options)
    sys.exit(0)


def _assist(policy: "Policy", setup: "Setup", options: Options) -> None:
    from ctxrl.core.flow import StochasticPolicy
    from ctxrl.core.learners.ppo import Ppo
    from ctxrl.core.per_prompt import trainable_part
    from ctxrl.core.rewards.outcome import Reward

    policy = trainable_part(policy, setup.prompts)
    if isinstance(policy, StochasticPolicy):  # If not, rank 0 says so.
        Ppo(policy, Reward(), setup.tasks, {}, options).assist()


def _finetune(
    policy: "Policy",
    setup: "Setup",
    options: Options,
    stores: list["Artifact"],
    discriminators: list["Artifact"],
) -> dict[str, Any]:
    from ctxrl.backends.devices import choose_device
    from ctxrl.backends.policies import SAVED_IN, load_saved
    from ctxrl.backends.vlms import load_judge
    from ctxrl.cli.inheritance import inherit, learners_encoder
    from ctxrl.core.finetuning import Finetuning
    from ctxrl.core.learners.choice import LEARNER_DEFAULTS, check_abilities
    from ctxrl.core.per_prompt import PerPromptPolicy, SavedPolicy, trainable_part
    from ctxrl.core.transfer import clone_updates
    from ctxrl.datasets.artifact import produce
    from ctxrl.datasets.checkpoints import CHECKPOINTS, numbered
    from ctxrl.datasets.curves import CurveLog

    inherited = inherit(setup, options, stores, discriminators)
    check_abilities(options.algo, trainable_part(policy, setup.prompts), inherited.episodes)
    encoder = learners_encoder(setup, options, inherited)
    start_judge = load_judge(options.vlm, options, options.device)
    keep_frames = _plan_frames(setup, options)

    # What has no effect must not stop a run from resuming.
    resolved = setup.settings | {"clone_updates": clone_updates(options, setup.tasks)}
    settings = {name: value for name, value in resolved.items() if name not in options.unused()}
    settings |= {"pool": inherited.pools, "learner_defaults": LEARNER_DEFAULTS}
    settings |= {"image_encoder": encoder.name} if encoder else {}
    parents = setup.parents | {"store": stores, "discriminator": discriminators}
    with produce(options.out, "finetune", "policy", settings, parents, "steps") as artifact:
        if artifact.manifest.results is not None:
            return artifact.finish(artifact.manifest.results)
        folder, device = artifact.path, choose_device(options.device)
        base = SavedPolicy.of(policy, folder / BASE_COPY, lambda saved: load_saved(saved, options.device))

        def save(into: "Artifact", tuned: "Policy", results: dict[str, Any]) -> dict[str, Any]:
            changes = results["change"]["per_task"]
            prompts = [task.instruction for task in setup.tasks if changes[task.name]["handed_on"] != "base"]
            whole = options.algo == "rlpd" or (not options.keep_skills and set(prompts) == set(setup.prompts))
            handed_on = tuned if whole else PerPromptPolicy(tuned, base, prompts) if prompts else base
            shutil.rmtree(into.path / SAVED_IN, ignore_errors=True)  # A finished one is under `earlier/`.
            handed_on.save(into.path / SAVED_IN)
            return into.finish({"policy": handed_on.identity, **results})

        def save_checkpoint(tuned: "Policy", results: dict[str, Any]) -> None:
            path = numbered(folder / CHECKPOINTS, results["env_steps"])
            # Without the budget, which may have grown since this round was first reached.
            with produce(
                path, "finetune", "policy", settings | {"steps": results["env_steps"]}, parents
            ) as into:
                if into.manifest.results is None:
                    save(into, tuned, results)

        with setup.rollouts(artifact, keep_frames=True) as rollouts:
            run = (policy, setup.tasks, inherited, rollouts, options, options.seed, folder, device, encoder)
            logs = (CurveLog(folder).write, options.checkpoints, save_checkpoint)
            outcome = Finetuning(*run, start_judge(folder), *logs, keep_frames).run()
        result = save(artifact, *outcome)
        shutil.rmtree(folder / BASE_COPY)
    if options.steps:
        _report(result)
    else:
        log.warning("with --steps 0 nothing was played, so evaluate the result before you rely on it")
    return result


def _plan_frames(setup: "Setup", options: Options) -> bool:
    """Whether frames stay once their round has been learned from. Refuses a run whose frames cannot fit."""
    droppable = options.learns_from_rounds_alone and all(task.redrawable for task in setup.tasks)
    keep = bool(options.keep_frames) or not droppable or setup.view.obs != "pixels"
    rounds = (options.iterations or options.steps) + 1 if keep else 1
    longest = (
        rounds
        * options.round_episodes
        * max(task.within(options.time_limit).max_steps for task in setup.tasks)
    )
    at_most = longest < options.steps or bool(options.until)
    advice = "lower --steps, --iterations or --image-size" if keep else "lower --round-episodes"
    setup.require_disk(min(longest, options.steps), at_most, advice)
    return keep


def _report(result: dict[str, Any]) -> None:
    rows = [["task", "base", "", "finetuned", "", "change", "95% interval", "handed on"]]
    for name, change in result["change"]["per_task"].items():
        scores = [cell for side in ("before", "after") for cell in score_cells(change[side])[:2]]
        difference = "-" if change["difference"] is None else f"{change['difference']:+.0%}"
        rows.append(
            [name, *scores, difference, "{:+.0%} to {:+.0%}".format(*change["ci95"]), change["handed_on"]]
        )
    for line in table(rows):
        log.info("%s", line)
    if result["errors"]:
        log.warning("%d episodes ended in error, and nothing learned from them", result["errors"])
