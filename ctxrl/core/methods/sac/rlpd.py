"""RL with Prior Data (Ball et al.): SAC from scratch, with demonstrations as half of every batch."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch

from ctxrl.core.episode import Episode
from ctxrl.core.errors import UsageError
from ctxrl.core.finetune.adapted import Adapted
from ctxrl.core.finetune.context import Context
from ctxrl.core.finetune.reward import Reward
from ctxrl.core.methods.sac.off_policy import Decisions, OffPolicy, rows_every
from ctxrl.core.methods.sac.settings import RlpdSettings
from ctxrl.core.methods.sac.updates import Actor, Adapter
from ctxrl.core.nets.flow import draw_noise
from ctxrl.core.nets.observations import Normaliser, ObservationEncoder
from ctxrl.core.protocols import Arrays, Policy, Task, View

REACH = 3.0  # In deviations of the demonstrated actions.


class Controller(Adapter):
    """The actor spans the range that the demonstrations use, not all that the robot can do."""

    family = "controller"

    def __init__(
        self,
        obs_encoder: ObservationEncoder,
        action_size: int,
        convention: str,
        hold: int,
        action_range: Sequence[Sequence[float]] = Task.action_range,
        **shape: int,
    ) -> None:
        arguments = {"convention": convention, "hold": hold, "action_range": action_range}
        super().__init__(obs_encoder, action_size=action_size, **arguments, **shape)
        self._allowed = torch.tensor(action_range)
        self.convention, self.hold, self.state_size = convention, hold, obs_encoder.size
        self.actions = Normaliser(action_size)
        self.actor = Actor(obs_encoder.size, action_size, **shape)

    def forward(self, features: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        low, high = self._range()
        return low + (high - low) * (self.actor(features, noise)[0] + 1) / 2

    def action_of(self, executed: torch.Tensor) -> torch.Tensor:
        low, high = self._range()
        return 2 * (executed - low) / (high - low) - 1

    def _range(self) -> torch.Tensor:
        return self.actions.invert(torch.tensor([[-REACH], [REACH]])).clamp(*self._allowed)


class ControllerPolicy(Adapted[Controller]):
    """Its base only played the opening round."""

    network_type = Controller

    def __init__(self, base: Policy, network: Controller, view: View, exploring: bool = False) -> None:
        super().__init__(base, network, view, exploring)
        self.action_convention, self.obs_keys = network.convention, list(network.obs_encoder.sizes)

    def act(self, obs: Arrays, prompts: Sequence[str], rngs: Sequence[np.random.Generator]) -> Arrays:
        noise = self.exploring * draw_noise(rngs, (self.network.actor.action_size,))
        action = self.consult(self.network, obs, prompts, noise)
        return {"actions": action[:, None].repeat(self.network.hold, axis=1)}


class Rlpd(OffPolicy[RlpdSettings]):
    adapter: Controller
    policy_type = ControllerPolicy
    defaults: ClassVar = {"restraint": 0.5, "state_noise": 0}  # No base policy supplies the precision.

    def __init__(self, context: Context[RlpdSettings], reward: Reward) -> None:
        task, settings = context.tasks[0], context.settings
        shown = [episode for episode in context.episodes if episode.summary.success]
        obs_encoder = ObservationEncoder.fitted(context.episodes, context.encoder)
        size, convention, limits = task.action_size, task.action_convention, task.action_range
        controller = Controller(obs_encoder, size, convention, settings.hold, limits, **settings.actor_shape)
        controller.actions.fit(np.concatenate([episode.actions for episode in shown]))
        super().__init__(context, reward, controller)

    @classmethod
    def check(cls, policy: Policy, prior: Sequence[Episode]) -> None:
        if not any(episode.summary.success for episode in prior):
            raise UsageError("RLPD needs demonstrations; start from a store with successes")

    def adapted(self, exploring: bool) -> ControllerPolicy:
        return ControllerPolicy(self.context.base, self.adapter, self.context.view, exploring)

    def is_demonstration(self, episode: Episode, own: bool) -> bool:
        return episode.summary.success and not own

    def steps_per_decision(self) -> float:
        return self.adapter.hold

    def decisions(self, episode: Episode, own: bool) -> Decisions:
        rows = episode.decision_rows() if own else rows_every(episode, self.adapter.hold)
        executed = torch.from_numpy(episode.chunks(self.adapter.hold)[rows].mean(axis=1)).float()
        return rows, {
            "state": self.adapter.obs_encoder.of(episode)[rows],
            "action": self.adapter.action_of(executed),
        }
