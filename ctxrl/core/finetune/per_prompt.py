"""A finetuned policy for the prompts that it improved, and the earlier policy, untouched, for all others."""

import copy
import functools
import re
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

from ctxrl.core.episode import derive_seed
from ctxrl.core.files import write_json
from ctxrl.core.protocols import (
    Arrays,
    NoisePolicy,
    PlanningPolicy,
    Policy,
    View,
    check_prompt,
    has_memory,
    history_of,
    keys_read_by,
)

FAMILY, TUNED, EARLIER = "per-prompt", "tuned", "earlier"
NOISE_METHODS = {"decode": NoisePolicy, "plan": PlanningPolicy}


class Traits(BaseModel):
    """What must be known of the earlier policy without loading it, which may take a GPU's memory."""

    identity: str
    view: View
    obs_keys: list[str] | None
    noise_methods: list[str]


class SavedPolicy:
    def __init__(self, directory: Path, traits: Traits, load: Callable[[Path], Policy]) -> None:
        self._directory, self._load, self.traits = directory, load, traits

    @classmethod
    def of(cls, policy: Policy, directory: Path, load: Callable[[Path], Policy]) -> Self:
        """Saves the policy as it is now, so that training can go on to change it."""
        policy.save(directory)
        methods = [name for name, kind in NOISE_METHODS.items() if isinstance(policy, kind)]
        traits = Traits(
            identity=policy.identity, view=policy.view, obs_keys=keys_read_by(policy), noise_methods=methods
        )
        return cls(directory, traits, load)

    @functools.cached_property
    def policy(self) -> Policy:
        return self._load(self._directory)

    @property
    def identity(self) -> str:
        return self.traits.identity

    def save(self, directory: Path) -> None:
        shutil.copytree(self._directory, directory, dirs_exist_ok=True)


def _words(prompt: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", prompt.casefold()))


class PerPromptPolicy:
    kept: tuple[str, ...] = ("actions",)  # What both policies give with every decision.

    def __init__(self, tuned: Policy, earlier: SavedPolicy, prompts: Iterable[str]) -> None:
        self.tuned, self._earlier, self.prompts = tuned, earlier, sorted(set(prompts))
        self._tuned_words, traits = {_words(prompt) for prompt in self.prompts}, earlier.traits
        self.view = tuned.view if tuned.view.obs == "pixels" else traits.view
        self.action_convention, self.instructions = tuned.action_convention, tuned.instructions
        self.batch_size, self.has_memory, self.history = (
            tuned.batch_size,
            has_memory(tuned),
            history_of(tuned),
        )
        keys = keys_read_by(tuned)
        self.obs_keys = sorted({*keys, *traits.obs_keys}) if keys and traits.obs_keys else None

    @property
    def identity(self) -> str:
        return f"{self.tuned.identity}/{derive_seed(self._earlier.identity, self.prompts):08x}"

    def is_tuned_for(self, prompt: str) -> bool:
        """Whatever its capitals and punctuation."""
        return _words(prompt) in self._tuned_words

    def member(self, prompt: str) -> Policy:
        return self.tuned if self.is_tuned_for(prompt) else self._earlier.policy

    def check_prompt(self, prompt: str) -> None:
        check_prompt(self.member(prompt), prompt)

    def act(self, obs: Arrays, prompts: Sequence[str], rngs: Sequence[np.random.Generator]) -> Arrays:
        def ask(member: Policy, rows: np.ndarray, shared: bool) -> Arrays:
            own = [copy.deepcopy(rngs[row]) if shared else rngs[row] for row in rows]
            decided = member.act(*_take(obs, prompts, rows), own)
            return {key: decided[key] for key in self.kept if key in decided}

        return self._route(prompts, ask)

    def save(self, directory: Path) -> None:
        self.tuned.save(directory / TUNED)
        self._earlier.save(directory / EARLIER)
        description = {"family": FAMILY, "prompts": self.prompts, EARLIER: self._earlier.traits.model_dump()}
        write_json(directory / "policy.json", description)

    def _route(self, prompts: Sequence[str], ask: Callable[[Policy, np.ndarray, bool], Arrays]) -> Arrays:
        tuned, everyone = np.array([self.is_tuned_for(each) for each in prompts]), np.arange(len(prompts))
        if tuned.all() or not tuned.any():
            return ask(self.member(prompts[0]), everyone, False)
        merged: Arrays = {}
        for own in (everyone[tuned], everyone[~tuned]):
            # Products round differently in other shapes, so a policy that states a size gets every row.
            whole = bool(self.batch_size)
            for key, values in ask(self.member(prompts[own[0]]), everyone if whole else own, whole).items():
                merged.setdefault(key, np.zeros((len(prompts), *values.shape[1:]), values.dtype))
                merged[key][own] = values[own] if whole else values
        return merged


class PerPromptNoisePolicy(PerPromptPolicy):
    tuned: NoisePolicy
    kept = ("actions", "noise")

    @property
    def noise_shape(self) -> tuple[int, ...]:
        return self.tuned.noise_shape

    def decode(self, obs: Arrays, prompts: Sequence[str], noise: np.ndarray) -> np.ndarray:
        def ask(member: Any, rows: np.ndarray, shared: bool) -> Arrays:
            return {"actions": member.decode(*_take(obs, prompts, rows), noise[rows])}

        return self._route(prompts, ask)["actions"]


class PerPromptPlanningPolicy(PerPromptNoisePolicy):
    tuned: PlanningPolicy

    @property
    def replan(self) -> int:
        return self.tuned.replan

    def plan(self, obs: Arrays, prompts: Sequence[str], noise: np.ndarray) -> np.ndarray:
        def ask(member: Any, rows: np.ndarray, shared: bool) -> Arrays:
            return {"actions": member.plan(*_take(obs, prompts, rows), noise[rows])}

        return self._route(prompts, ask)["actions"]


def per_prompt_policy(tuned: Policy, earlier: SavedPolicy, prompts: Iterable[str]) -> PerPromptPolicy:
    """It can do what both policies can."""
    shared = [name for name in earlier.traits.noise_methods if isinstance(tuned, NOISE_METHODS[name])]
    kind = (
        PerPromptPlanningPolicy if "plan" in shared else PerPromptNoisePolicy if shared else PerPromptPolicy
    )
    return kind(tuned, earlier, prompts)


def load_per_prompt(directory: Path, description: dict[str, Any], load: Callable[[Path], Policy]) -> Policy:
    earlier = SavedPolicy(directory / EARLIER, Traits(**description[EARLIER]), load)
    return per_prompt_policy(load(directory / TUNED), earlier, description["prompts"])


def _take(obs: Arrays, prompts: Sequence[str], rows: np.ndarray) -> tuple[Arrays, list[str]]:
    return {key: values[rows] for key, values in obs.items()}, [prompts[row] for row in rows]


def trainable_part(policy: Policy, prompts: Sequence[str]) -> Policy:
    """The newest part of a policy that answers any of these prompts."""
    while isinstance(policy, PerPromptPolicy):
        policy = policy.member(max(prompts, key=policy.is_tuned_for))
    return policy
