"""PPO for flow policies. With a prompt pool, this is PDE's second stage."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ctxrl.core.episode import Episode, Summary
from ctxrl.core.errors import CtxrlError, UsageError
from ctxrl.core.finetune.context import Context
from ctxrl.core.finetune.learner import Learner
from ctxrl.core.finetune.reward import Reward
from ctxrl.core.methods.pde.curriculum import Curriculum, mixed_log_prob
from ctxrl.core.methods.ppo import ranks
from ctxrl.core.methods.ppo.settings import PpoSettings
from ctxrl.core.nets.flow import TRANSITION, StochasticPolicy
from ctxrl.core.nets.vision import compact_for
from ctxrl.core.protocols import Arrays, Policy, Task
from ctxrl.core.utils.frames import concatenate, select

CLIP = 0.2
DUAL_CLIP = 3.0
VALUE_CLIP = 0.2
LARGEST_LOG_RATIO = 20.0  # Far past every clip, and short of overflow.


def advantages(rewards: np.ndarray, values: np.ndarray, discount: float, trace: float) -> np.ndarray:
    """GAE over one whole episode."""
    surprises = rewards + discount * np.append(values[1:], 0) - values
    result, running = np.zeros(len(rewards)), 0.0
    for step in reversed(range(len(rewards))):
        result[step] = running = surprises[step] + discount * trace * running
    return result


def surrogate(log_ratio: torch.Tensor, advantage: torch.Tensor) -> torch.Tensor:
    """The clipped objective of each sample. The dual clip bounds what a bad action can cost."""
    ratio = log_ratio.clamp(max=LARGEST_LOG_RATIO).exp()
    clipped = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    return torch.where(advantage < 0, torch.maximum(clipped, DUAL_CLIP * advantage), clipped)


class Exploring:
    """A policy that takes one of its denoising steps at random, and records it."""

    def __init__(self, policy: StochasticPolicy, noise_level: float) -> None:
        self._policy, self._noise_level = policy, noise_level
        self.view, self.action_convention = policy.view, policy.action_convention
        self.instructions, self.batch_size = policy.instructions, policy.batch_size

    @property
    def identity(self) -> str:
        return self._policy.identity

    def act(self, obs: Arrays, prompts: Sequence[str], rngs: Sequence[np.random.Generator]) -> Arrays:
        return self._policy.explore(obs, prompts, rngs, self._noise_level)

    def save(self, directory: Path) -> None:
        self._policy.save(directory)


@dataclass(frozen=True)
class Experience:
    """A row for each decision of a round."""

    obs: Arrays  # Frames stay on disk until rows are taken.
    columns: Arrays

    def take(self, rows: np.ndarray) -> "Experience":
        return Experience(*({key: table[key][rows] for key in table} for table in (self.obs, self.columns)))


class Ppo(Learner[PpoSettings]):
    def __init__(self, context: Context[PpoSettings], reward: Reward) -> None:
        super().__init__(context, reward)
        policy, settings = context.base, self.settings
        assert isinstance(policy, StochasticPolicy)
        self._policy, self._curriculum = policy, Curriculum(context.tasks, context.prior.pools, settings)
        self._noise_level = settings.noise_level * settings.temperature
        self._micro_batch = settings.micro_batch or policy.update_rows
        self._pending: list[tuple[Summary, Arrays, Arrays, torch.Tensor]] = []
        rate = settings.ppo_rate or policy.cloning_rate / 10
        self.optimizers["policy"] = torch.optim.Adam(policy.trainable_parameters(), rate, fused=True)
        self.optimizers["value"] = torch.optim.Adam(
            policy.value_parameters(), settings.value_rate, fused=True
        )
        self._parameters = [*policy.trainable_parameters(), *policy.value_parameters()]
        self.statistics["curriculum"] = self._curriculum.averages

    @classmethod
    def check(cls, policy: Policy, prior: Sequence[Episode]) -> None:
        if not isinstance(policy, StochasticPolicy):
            raise UsageError("PPO needs log-probabilities, which this policy does not give; use --algo auto")

    def prompt(self, task: Task, rng: np.random.Generator) -> str:
        return self._curriculum.prompt(task, rng)

    def policy(self, exploring: bool) -> StochasticPolicy | Exploring:
        return Exploring(self._policy, self._noise_level) if exploring else self._policy

    def remember(self, episode: Episode, own: bool, pending: bool = True) -> None:
        reward_rows = self.reward.add_episode(episode, own)
        if own and pending:
            rows = episode.decision_rows()
            obs = {
                key: select(values, rows) for key, values in compact_for(self._policy, episode.obs).items()
            }
            self._pending.append((episode.summary, episode.decisions, obs, reward_rows[rows]))

    def learn(self, generator: torch.Generator) -> dict[str, Any]:
        if not self._pending:
            return {}
        alpha = float(np.mean([self._curriculum.alpha(task.name) for task in self.context.tasks]))
        self._curriculum.update([summary for summary, *_ in self._pending])
        experience = self._gather()
        offset = self._starting_offset(experience)
        size = len(experience.columns["advantage"])
        for _ in range(self.settings.epochs):
            order = torch.randperm(size, generator=generator).numpy()
            for rows in np.array_split(order, max(1, round(size / self.settings.ppo_batch))):
                self._update(experience, rows)
        return {"alpha": alpha, "log_ratio_offset": offset}

    def assist(self) -> None:
        """All that a rank other than the first does."""
        ranks.serve(self._parameters, self._backward)

    def _gather(self) -> Experience:
        settings, observations, tables = self.settings, [], []
        for summary, decisions, obs, reward_rows in self._pending:
            # 0/1 as published. Scaled by 1 − γ, a bonus of at most 1 never adds up to more than finishing.
            rewards = (1 - settings.ppo_discount) * self.reward.bonus(reward_rows).numpy()
            rewards[-1] += summary.success
            advantage = advantages(rewards, decisions["value"], settings.ppo_discount, settings.gae_lambda)
            observations.append(obs)
            tables.append(
                {key: decisions[key] for key in (*TRANSITION, "log_prob", "value")}
                | {
                    "advantage": advantage,
                    "return": advantage + decisions["value"],
                    "sent": np.full(len(rewards), summary.prompt, object),
                    "original": np.full(len(rewards), summary.original_prompt, object),
                    "success": np.full(len(rewards), summary.success),
                }
            )
        self._pending = []
        obs, columns = (
            {key: concatenate([part[key] for part in parts]) for key in parts[0]}
            for parts in (observations, tables)
        )
        centred = columns["advantage"] - columns["advantage"].mean()
        # The score-function estimate of the entropy's gradient.
        surprise = columns["log_prob"].mean() - columns["log_prob"]
        columns["advantage"] = centred / (centred.std() + 1e-8) + settings.entropy_bonus * surprise
        return Experience(obs, columns)

    @torch.no_grad()
    def _starting_offset(self, experience: Experience) -> float | None:
        """The mean log-ratio on pool episodes before any update. In ordinary PPO it would be zero."""
        columns = experience.columns
        pooled = np.flatnonzero(columns["sent"] != columns["original"])[: self._micro_batch]
        if not len(pooled):
            return None
        sent, original, _ = self._log_probs(experience, pooled)
        return float(mixed_log_prob(sent, original, self.settings.backprop).mean()) - float(
            columns["log_prob"][pooled].mean()
        )

    def _update(self, experience: Experience, rows: np.ndarray) -> None:
        own, *others = np.array_split(rows, ranks.count())
        shares = [(experience.take(part), np.arange(len(part)), len(rows)) for part in others]
        with ranks.helped(self._parameters, shares):
            self._backward(experience, own, len(rows))
        for optimizer in self.optimizers.values():
            if not torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0).isfinite():
                raise CtxrlError("a PPO gradient is not finite; try a lower --ppo-rate")
            optimizer.step()
            optimizer.zero_grad()

    def _backward(self, experience: Experience, rows: np.ndarray, batch: int) -> None:
        """Add these rows' part of the mean gradient over `batch` rows."""
        pooled = (experience.columns["sent"] != experience.columns["original"])[rows]
        limit = self._micro_batch
        for group in (rows[pooled], rows[~pooled]):  # Apart, because the second needs only one pass.
            for start in range(0, len(group), limit):
                (self.losses(experience, group[start : start + limit]).sum() / batch).backward()

    def losses(self, experience: Experience, rows: np.ndarray) -> torch.Tensor:
        """One for each row."""
        sent, original, value = self._log_probs(experience, rows)
        old, old_value, advantage, target, success = (
            torch.as_tensor(experience.columns[key][rows], dtype=torch.float32, device=sent.device)
            for key in ("log_prob", "value", "advantage", "return", "success")
        )
        objective = surrogate(mixed_log_prob(sent, original, self.settings.backprop) - old, advantage)
        if self.settings.guard == "bridge" and original is not sent:
            # The ratio starts at √(π(a|p₀)/π(a|p)): nil, like its gradient, when the prompts disagree.
            # Raising the successes' likelihood under p₀ closes the gap.
            objective = objective + self.settings.bridge_weight * success * original
        held = old_value + (value - old_value).clamp(-VALUE_CLIP, VALUE_CLIP)
        return 0.5 * torch.maximum((value - target).square(), (held - target).square()) - objective

    def _log_probs(
        self, experience: Experience, rows: np.ndarray
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Under the prompt sent and under the original one, and the value."""
        sent, original = (experience.columns[key][rows].tolist() for key in ("sent", "original"))
        log_probs, value = self._policy.log_probs(
            {key: values[rows] for key, values in experience.obs.items()},
            [sent] if sent == original else [sent, original],
            {key: experience.columns[key][rows] for key in TRANSITION},
            self._noise_level,
        )
        passes = log_probs.unbind()
        return passes[0], passes[-1], value
