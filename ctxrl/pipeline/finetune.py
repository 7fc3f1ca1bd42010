"""Improve a policy under the original prompt, reusing earlier rollouts."""

import logging
import shutil
from typing import Any

from ctxrl.backends.devices import choose_device
from ctxrl.backends.policies import SAVED_IN, USERS_CODE, load_saved
from ctxrl.backends.tasks import benchmark_instructions
from ctxrl.backends.vlms import load_judge
from ctxrl.backends.vlms.offline import OfflineProposer
from ctxrl.core.errors import UsageError
from ctxrl.core.finetune.context import Context
from ctxrl.core.finetune.loop import Finetuning
from ctxrl.core.finetune.per_prompt import SavedPolicy, per_prompt_policy, trainable_part
from ctxrl.core.finetune.reward import Reward
from ctxrl.core.methods.auto.loop import AutoFinetuning
from ctxrl.core.methods.auto.self_imitation import clone_updates, drawn_frames
from ctxrl.core.methods.ppo import ranks
from ctxrl.core.methods.ppo.learner import Ppo
from ctxrl.core.methods.registry import LEARNERS, REWARDS
from ctxrl.core.nets.flow import StochasticPolicy
from ctxrl.core.protocols import Policy, encoder_of
from ctxrl.datasets.artifact import Artifact, produce
from ctxrl.datasets.checkpoints import CHECKPOINTS, numbered
from ctxrl.datasets.curves import CurveLog
from ctxrl.pipeline.commands import FinetuneOptions
from ctxrl.pipeline.options import NoResult
from ctxrl.pipeline.prior_data import completed, gather_prior_data, learners_encoder
from ctxrl.pipeline.resources import STEPS_PER_DRAWN_FRAME
from ctxrl.pipeline.setup import Setup, set_up
from ctxrl.reports.tables import score_cells, table

log = logging.getLogger(__name__)

BASE_COPY = ".base"  # In the run's folder, while it trains.


def finetune(options: FinetuneOptions) -> dict[str, Any]:
    if ranks.count() > 1 and options.algo != "ppo":
        raise UsageError("only PPO runs on several processes; give --algo ppo, or leave out torchrun")
    out = None if ranks.is_helper() else options.out
    options = options.model_copy(update={"device": ranks.own_device(options.device), "out": out})
    source = Artifact.open(options.artifact) if options.artifact else None
    kind = source and source.manifest.kind
    code = (
        options.policy
        if options.policy and options.policy.startswith(USERS_CODE) and kind == "policy"
        else None
    )
    options = options.model_copy(update={"policy": None} if code else {})
    if kind in ("demo", "history") or (kind == "policy" and options.policy):
        raise UsageError(
            f"{options.artifact} is a {kind}; start from a store, a discriminator, or one policy"
        )
    if (options.reward == "gvl") != bool(options.vlm):
        raise UsageError("--reward gvl and --vlm go together: a VLM, such as openai:MODEL, judges progress")
    discriminators = [source.require("discriminator")] if source and kind == "discriminator" else []
    stores = [source] if source and kind == "store" else []
    stores += [store for discriminator in discriminators for store in discriminator.parents("store")]

    setup = set_up(completed(options, stores, discriminators), source, code)
    policy = setup.served_policy("be finetuned")
    with ranks.joined(policy.identity):
        if not ranks.is_helper():
            return _finetune(policy, setup, options, stores, discriminators)
        _assist(policy, setup, options)
    raise NoResult


def _assist(policy: Policy, setup: Setup, options: FinetuneOptions) -> None:
    policy = trainable_part(policy, setup.prompts)
    if isinstance(policy, StochasticPolicy):  # If not, rank 0 says so.
        device = choose_device(options.device)
        Ppo(Context(options, policy, setup.tasks, setup.view, device), Reward()).assist()


def _finetune(
    policy: Policy,
    setup: Setup,
    options: FinetuneOptions,
    stores: list[Artifact],
    discriminators: list[Artifact],
) -> dict[str, Any]:
    prior = gather_prior_data(setup, options, stores, discriminators)
    learner_type = LEARNERS[options.algo].load()
    trained = trainable_part(policy, setup.prompts)
    learner_type.check(trained, prior.episodes)
    encoder = learners_encoder(setup, options, prior)
    start_judge = load_judge(options.vlm, options, options.device)
    drawn = drawn_frames(options, trained, setup.tasks) if options.algo == "auto" else 0
    if options.drawn_frames and not drawn:
        raise UsageError(
            "--drawn-frames has no effect unless a policy that reads cameras is cloned on LIBERO's layouts"
        )
    keep_frames = _plan_frames(setup, options, 0 if encoder_of(trained) else drawn)
    proposer = OfflineProposer(policy.instructions or benchmark_instructions(setup.tasks))

    # What has no effect must not stop a run from resuming.
    resolved = setup.settings | {"clone_updates": clone_updates(options, trained, setup.tasks)}
    settings = {name: value for name, value in resolved.items() if name not in options.unused()}
    defaults = {name: LEARNERS[name].load().defaults for name in ("residual", "dsrl", "rlpd")}
    settings |= {"pool": prior.pools, "learner_defaults": defaults}  # So that it never resumes under others.
    settings |= {"image_encoder": encoder.name} if encoder else {}
    parents = setup.parents | {"store": stores, "discriminator": discriminators}
    with produce(options.out, "finetune", "policy", settings, parents, "steps") as artifact:
        if artifact.manifest.results is not None:
            return artifact.finish(artifact.manifest.results)
        folder, device = artifact.path, choose_device(options.device)
        base = SavedPolicy.of(policy, folder / BASE_COPY, lambda saved: load_saved(saved, options.device))

        def save(into: Artifact, tuned: Policy, results: dict[str, Any]) -> dict[str, Any]:
            changes = results["change"]["per_task"]
            prompts = [task.instruction for task in setup.tasks if changes[task.name]["handed_on"] != "base"]
            whole = options.algo == "rlpd" or (not options.keep_skills and set(prompts) == set(setup.prompts))
            handed_on = tuned if whole else per_prompt_policy(tuned, base, prompts) if prompts else base
            shutil.rmtree(into.path / SAVED_IN, ignore_errors=True)  # A finished one is under `earlier/`.
            handed_on.save(into.path / SAVED_IN)
            return into.finish({"policy": handed_on.identity, **results})

        def save_checkpoint(tuned: Policy, results: dict[str, Any]) -> None:
            path = numbered(folder / CHECKPOINTS, results["env_steps"])
            # Without the budget, which may have grown since this round was first reached.
            with produce(
                path, "finetune", "policy", settings | {"steps": results["env_steps"]}, parents
            ) as into:
                if into.manifest.results is None:
                    save(into, tuned, results)

        with setup.rollouts(artifact, keep_frames=True) as rollouts:
            outcome = (AutoFinetuning if options.algo == "auto" else Finetuning)(
                context=Context(
                    options,
                    policy,
                    setup.tasks,
                    setup.view,
                    device,
                    prior,
                    encoder,
                    start_judge(folder),
                    proposer,
                ),
                rollouts=rollouts,
                learner_name=options.algo,
                learner_type=learner_type,
                reward_type=REWARDS[options.reward].load(),
                seed=options.seed,
                directory=folder,
                on_round=CurveLog(folder).write,
                checkpoints=options.checkpoints,
                on_checkpoint=save_checkpoint,
                keep_frames=keep_frames,
            ).run()
        result = save(artifact, *outcome)
        shutil.rmtree(folder / BASE_COPY)
    if options.steps:
        _report(result)
    else:
        log.warning("with --steps 0 nothing was played, so evaluate the result before you rely on it")
    return result


def _plan_frames(setup: Setup, options: FinetuneOptions, drawn: int) -> bool:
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
    setup.require_disk(min(longest, options.steps) + drawn * STEPS_PER_DRAWN_FRAME, at_most, advice)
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
    if helped := result["simulator_help"]:
        log.info(
            "the simulator helped with %s; --rollouts-only learns as a real arm would", ", ".join(helped)
        )
    if result["errors"]:
        log.warning("%d episodes ended in error, and nothing learned from them", result["errors"])
