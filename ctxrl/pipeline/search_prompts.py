"""Find wordings under which a frozen policy succeeds."""

import dataclasses
import logging
from typing import Any

from ctxrl.backends.tasks import benchmark_instructions
from ctxrl.backends.vlms import load_supervisor
from ctxrl.core.errors import UsageError
from ctxrl.core.evaluation import score
from ctxrl.core.methods.pde.search import ENOUGH, ROLLOUTS, Search, pool
from ctxrl.core.protocols import WatchingSupervisor, check_prompt
from ctxrl.datasets.artifact import produce
from ctxrl.datasets.prompt_files import POOL, read_prompts, write_pool
from ctxrl.pipeline.commands import SearchPromptsOptions
from ctxrl.pipeline.setup import set_up

log = logging.getLogger(__name__)

NOTHING_TO_TRY = "no new prompt is left to try, so give --prompts or another --vlm"


def search_prompts(options: SearchPromptsOptions) -> dict[str, Any]:
    setup = set_up(options)
    policy, names = setup.served_policy("follow a prompt"), [task.name for task in setup.tasks]
    given = read_prompts(options.prompts, names) if options.prompts else {}
    if options.prompts and not any(given.values()):
        raise UsageError(f"{options.prompts} holds no prompts; write one to a line")
    for prompt in {prompt for prompts in given.values() for prompt in prompts}:
        check_prompt(policy, prompt)
    vlm = options.vlm or (None if given else "offline")
    known = (policy.instructions or benchmark_instructions(setup.tasks)) if options.training_text else ()
    start_supervisor = load_supervisor(vlm, known, options, options.device)

    settings = setup.settings | {"vlm": vlm, "prompts": given}
    rollouts_each = options.rollouts or ROLLOUTS[options.preset]
    settings["preset_defaults"] = {"rollouts": rollouts_each, "enough": str(ENOUGH[options.preset])}
    if options.preset == "paper" and not (options.enough or options.min_pool):
        setup.require_disk_for((1 + options.rounds * options.candidates) * rollouts_each, options.time_limit)
    with (
        produce(options.out, "search-prompts", "store", settings, setup.parents, "rounds") as artifact,
        setup.rollouts(artifact) as rollouts,
    ):
        if artifact.manifest.results is not None and (artifact.path / POOL).exists():
            return artifact.finish(artifact.manifest.results)
        supervisor, history, played = start_supervisor(artifact.path), [], []
        for task in setup.tasks:
            log.info("searching for %s", task.name)
            search = Search(task, policy, supervisor, rollouts, options, options.seed)
            tried = search.run(given.get(task.name, ()))
            if not pool(tried):
                advice = NOTHING_TO_TRY if search.exhausted else "a larger --rounds carries on"
                log.warning("no prompt succeeded in %d episodes; %s", len(search.played), advice)
            history += tried
            played += search.played
        write_pool(artifact.path, names, pool(history))
        totals = score(played)
        results = {
            "pool": [dataclasses.asdict(trial) for trial in pool(history)],
            "tried": [dataclasses.asdict(trial) for trial in history],
            **{key: totals[key] for key in ("env_steps", "episodes", "successes", "errors")},
        }
        if isinstance(supervisor, WatchingSupervisor):
            results["vlm"] = supervisor.usage()
            log.info("%(calls)d VLM calls: %(input_tokens)d tokens in, %(output_tokens)d out", results["vlm"])
        return artifact.finish(results)
