"""Diffusion Steering via RL (Wagenmaker et al.): SAC over a frozen policy's starting noise."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch

from ctxrl.core.episode import Episode
from ctxrl.core.errors import UsageError
from ctxrl.core.finetune.context import Context
from ctxrl.core.finetune.reward import Reward
from ctxrl.core.methods.sac.off_policy import (
    BATCH,
    CRITIC_UPDATES_PER_ACTOR_UPDATE,
    Decisions,
    OffPolicy,
    rows_every,
)
from ctxrl.core.methods.sac.settings import DsrlSettings
from ctxrl.core.methods.sac.steering import SteeredPolicy, Steering
from ctxrl.core.methods.sac.updates import QLearning, Transitions
from ctxrl.core.nets.observations import Normaliser, ObservationEncoder
from ctxrl.core.nets.vision import compact_for
from ctxrl.core.protocols import NoisePolicy, Policy, keys_read_by

UPDATES_PER_DECODING = 8  # Decoding costs many updates, so each decoded batch serves several.
DECODED_AT_ONCE = 64


class Dsrl(OffPolicy[DsrlSettings]):
    """DSRL-SAC: the base policy is part of the environment."""

    adapter: Steering
    policy_type = SteeredPolicy
    defaults: ClassVar = {"restraint": 6.0, "state_noise": 0.2}

    def __init__(self, context: Context[DsrlSettings], reward: Reward) -> None:
        assert isinstance(context.base, NoisePolicy)
        self.base, self._base_identity, settings = context.base, context.base.identity, context.settings
        obs_encoder = ObservationEncoder.fitted(context.episodes, context.encoder)
        super().__init__(
            context,
            reward,
            Steering(obs_encoder, self.base.noise_shape, settings.noise_bound, **settings.actor_shape),
        )
        self._weights = self.sac.parameters()
        self._first_weights = [weight.detach().clone() for weight in self._weights]

    @classmethod
    def check(cls, policy: Policy, prior: Sequence[Episode]) -> None:
        if not isinstance(policy, NoisePolicy):
            raise UsageError(
                "DSRL chooses the policy's starting noise, which this policy does not take (a stock openpi "
                "server ignores it, while 'ctxrl serve' takes it); use --algo residual"
            )

    def base_changed(self) -> None:
        """The same noise now gives other actions, so all that was learned about it goes."""
        self._base_identity = self.base.identity
        self.empty_replay()
        for weight, first in zip(self._weights, self._first_weights, strict=True):
            weight.detach().copy_(first)
        for optimizer in self.sac.optimizers.values():
            for moment in (moment for state in optimizer.state.values() for moment in state.values()):
                moment.zero_()  # In place, where a CUDA graph expects it.

    def adapted(self, exploring: bool) -> SteeredPolicy:
        return SteeredPolicy(self.base, self.adapter, self.context.view)

    def decisions(self, episode: Episode, own: bool) -> Decisions | None:
        summary = episode.summary
        if own and summary.policy.startswith(f"{self._base_identity}+"):
            action = episode.decisions["steering"]
        elif (summary.policy, summary.prompt) == (self._base_identity, summary.original_prompt):
            action = self.adapter.action_of(episode.decisions["noise"])
        else:
            return None  # Under other weights or words, the same noise gives other actions.
        rows = episode.decision_rows()
        return rows, {"state": self.adapter.obs_encoder.of(episode)[rows], "action": torch.from_numpy(action)}


class NoiseAliasedDsrl(Dsrl):
    """DSRL-NA. Q_A learns by TD on the robot's actions, so any episode teaches it. Q_W, the critic of the
    noise, is fitted to Q_A(s, decode(s, w)), and the actor maximises that."""

    def __init__(self, context: Context[DsrlSettings], reward: Reward) -> None:
        super().__init__(context, reward)
        first, action_size = context.episodes[0], context.tasks[0].action_size
        obs = {key: values[:1] for key, values in first.obs.items()}
        noise = np.zeros((1, *self.base.noise_shape), np.float32)
        self._chunk = len(self.base.decode(obs, [first.summary.original_prompt], noise)[0])
        self._normaliser = Normaliser(action_size)
        self._normaliser.fit(np.concatenate([episode.actions for episode in context.episodes]))
        inputs = self.adapter.state_size + self._chunk * action_size
        self._q_a = QLearning(inputs, context.settings, context.device, self.compiled)
        self._obs_keys: list[str] = []
        self._prompts = [task.instruction for task in context.tasks]
        self.optimizers["action_critics"] = self._q_a.trainer.optimizer
        self.statistics |= dict(self._q_a.targets.named_parameters("action_targets"))

    def decisions(self, episode: Episode, own: bool) -> Decisions:
        rows = episode.decision_rows() if own else rows_every(episode, self._chunk)
        keys = keys_read_by(self.base) or episode.obs
        obs = compact_for(self.base, {key: episode.obs[key][rows] for key in keys})
        self._obs_keys = list(obs)
        return rows, {
            "state": self.adapter.obs_encoder.of(episode)[rows],
            "action": self._flat(episode.chunks(self._chunk)[rows]),
            "prompt": torch.full(
                (len(rows),), [task.name for task in self.context.tasks].index(episode.summary.task)
            ),
            **{f"obs/{key}": torch.from_numpy(values) for key, values in obs.items()},
        }

    def train(self, updates: int, generator: torch.Generator) -> None:
        for update in range(updates):
            if update % UPDATES_PER_DECODING == 0:
                numbers = self.draw(BATCH, generator)
                batch, following = self.transitions(numbers), self.replay.decisions["next"][numbers]
                # One decoding serves twice: as Q_A's next action, and as Q_W's sample.
                steering = self.sac.sample(batch.next_state, generator)
                next_action = self._decode(following, steering, generator)
            state = self.blurred(batch.state, generator)
            self._q_a.update(batch._replace(state=state), next_action, generator)
            with torch.no_grad():
                value = self._q_a.critics(batch.next_state, next_action).mean(dim=0)
            fit = Transitions(batch.next_state, steering, value, batch.next_state, torch.zeros_like(value))
            self.sac.q.update(fit, steering, generator)
            if update % CRITIC_UPDATES_PER_ACTOR_UPDATE == 0:
                self.sac.update_actor(state, generator)

    def _decode(
        self, numbers: torch.Tensor, steering: torch.Tensor, generator: torch.Generator
    ) -> torch.Tensor:
        held, chunks = self.replay.decisions, []
        for rows, action in zip(
            numbers.split(DECODED_AT_ONCE), steering.cpu().split(DECODED_AT_ONCE), strict=True
        ):
            noise = torch.randn(len(rows), *self.base.noise_shape, generator=generator)
            chunks.append(
                self.base.decode(
                    {key: held[f"obs/{key}"][rows].numpy() for key in self._obs_keys},
                    [self._prompts[number] for number in held["prompt"][rows]],
                    self.adapter.steered(noise.numpy(), action.numpy()),
                )
            )
        return self._flat(np.concatenate(chunks)).to(self.context.device)

    def _flat(self, chunks: np.ndarray) -> torch.Tensor:
        return self._normaliser(torch.from_numpy(chunks).float()).flatten(1)
