"""The learners by name, what each needs of a policy, and how `auto` picks one."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ctxrl.core.episode import Episode
from ctxrl.core.errors import UsageError
from ctxrl.core.flow import StochasticPolicy
from ctxrl.core.learners.best_of_n import BestOfN, BestOfNPolicy, Ranker
from ctxrl.core.learners.dsrl import Dsrl, NoiseAliasedDsrl
from ctxrl.core.learners.ppo import Ppo
from ctxrl.core.learners.protocol import Learner, Start
from ctxrl.core.learners.residual import Residual, ResidualPolicy, ResidualSac
from ctxrl.core.learners.rlpd import Controller, ControllerPolicy, Rlpd
from ctxrl.core.learners.steering import SteeredPolicy, Steering, noise_response
from ctxrl.core.protocols import NoisePolicy, Policy, View
from ctxrl.core.vision import Encoders

log = logging.getLogger(__name__)

STEERABLE_RESPONSE = 0.1


def _ppo(start: Start) -> Ppo:
    assert isinstance(start.base, StochasticPolicy)
    return Ppo(start.base, start.reward, start.tasks, start.pools, start.settings)


LEARNERS: dict[str, Callable[[Start], Learner]] = {
    "residual": ResidualSac,
    "dsrl": Dsrl,
    "dsrl-na": NoiseAliasedDsrl,
    "rlpd": Rlpd,
    "best-of-n": BestOfN,
    "ppo": _ppo,
}
# For the settings that were left to the learner. A run records them, so that it never resumes under others.
LEARNER_DEFAULTS = {"residual": ResidualSac.defaults, "dsrl": Dsrl.defaults, "rlpd": Rlpd.defaults}
FAMILIES: dict[str, tuple[Any, Any]] = {
    network.family: (policy, network)
    for policy, network in (
        (ResidualPolicy, Residual),
        (SteeredPolicy, Steering),
        (ControllerPolicy, Controller),
        (BestOfNPolicy, Ranker),
    )
}


def check_abilities(algo: str, policy: Policy, inherited: Sequence[Episode]) -> None:
    if algo == "ppo" and not isinstance(policy, StochasticPolicy):
        raise UsageError("PPO needs log-probabilities, which this policy does not give; use --algo auto")
    if algo.startswith("dsrl") and not isinstance(policy, NoisePolicy):
        raise UsageError(
            "DSRL chooses the policy's starting noise, which this policy does not take (a stock openpi "
            "server ignores it, while 'ctxrl serve' takes it); use --algo residual"
        )
    if algo == "rlpd" and not any(episode.summary.success for episode in inherited):
        raise UsageError("RLPD needs demonstrations; start from a store with successes")


def choose_learner(policy: Policy, opening: Sequence[Episode], seed: int) -> str:
    """Steering stays among the motions that the policy knows, but only if noise changes them."""
    if not isinstance(policy, NoisePolicy):
        log.info("choosing residual: this policy takes no starting noise")
        return "residual"
    response = noise_response(policy, opening, np.random.default_rng(seed))
    choice = "dsrl" if response >= STEERABLE_RESPONSE else "residual"
    log.info(
        "choosing %s: noise moves this policy's actions by %.0f%% of their spread, and steering needs %.0f%%",
        *(choice, 100 * response, 100 * STEERABLE_RESPONSE),
    )
    return choice


def load_adapted(directory: Path, description: dict[str, Any], base: Policy, encoders: Encoders) -> Policy:
    policy, network = FAMILIES[description["family"]]
    return policy(base, network.load(directory, encoders), View(**description.get("view", {})))
