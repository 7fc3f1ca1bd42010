"""Pi0.5 or Pi0 as a policy: observations and prompts in, robot actions out."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch

from ctxrl.backends import gpus
from ctxrl.backends.devices import choose_device
from ctxrl.backends.openpi_keys import ACTION_SIZE, OBS_KEYS, camera_frames, state_vector
from ctxrl.backends.policies.pi05 import lora
from ctxrl.backends.policies.pi05.checkpoint import Checkpoint
from ctxrl.backends.policies.pi05.engine import FULL_TRAINING_ROWS, PASS_ROWS, Engine
from ctxrl.backends.policies.pi05.network import Network
from ctxrl.backends.policies.pi05.statistics import action_origin
from ctxrl.backends.policies.pi05.text import Tokens
from ctxrl.backends.policies.pi05.weights import VLM, empty_model, sampled_digest
from ctxrl.backends.sims.panda import ACTION_CONVENTION
from ctxrl.core.errors import UsageError
from ctxrl.core.nets import flow
from ctxrl.core.nets.tensors import Tensors, restore
from ctxrl.core.protocols import Arrays, CloningBatch, View
from ctxrl.core.utils.threads import use_threads_for

# GPU memory, from the peaks of benchmarks/pi05.py.
WORKING_SHARE = 1.7  # Of the weights, with the activations of a rollout.
TRAINING_BYTES = 19  # For a parameter: itself in two precisions, its gradient, and Adam's moments.
ADAPTED_BYTES = (
    10  # For one under LoRA, by arithmetic: its sum with the factors twice, and that sum's gradient.
)
LORA_RANK, LORA_RATE = 16, 10  # The second is times the rate of whole weights.


class Pi05Policy:
    view = View("pixels", 256)
    obs_keys: Sequence[str] = OBS_KEYS
    cloning_batch, cloning_rate = 32, 2.5e-5  # openpi's defaults for finetuning.

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.checkpoint, self.recipe = checkpoint, checkpoint.recipe
        self.action_convention: str | None = checkpoint.options.convention or ACTION_CONVENTION
        recipe, weights, tuned = checkpoint.recipe, checkpoint.weights, _is_tuned(device)
        use_threads_for(_count(weights))
        model = empty_model(weights, recipe.horizon)
        network = Network(
            model, weights, recipe.steps, device, _dtype(checkpoint.options.dtype, device), tuned
        )
        if checkpoint.options.train == "lora":
            self.cloning_rate *= LORA_RATE
        self.engine = Engine(network, recipe, int(checkpoint.options.cache_gb * 1e9), tuned)
        if checkpoint.value_head:
            restore(self.engine.value_head, checkpoint.value_head, Path(checkpoint.source))
        self.instructions: Sequence[str] = list(checkpoint.instructions)
        self.horizon, self.replan = recipe.horizon, recipe.replan
        self.noise_shape: tuple[int, ...] = (recipe.horizon, network.action_width)
        # A CPU gains nothing from batches. A GPU takes whoever is waiting, while the others simulate.
        self.batch_size: int | None = 1 if device.type == "cpu" else None
        # Beyond this, PPO should accumulate gradients itself: here, each pass would have to run twice.
        self.update_rows = FULL_TRAINING_ROWS if checkpoint.options.train == "full" else PASS_ROWS

    @classmethod
    def placed(cls, checkpoint: Checkpoint, device: str) -> Self:
        """On a device that `--device` allows and that has room."""
        width = 4 if checkpoint.options.dtype == "float32" else 2
        return cls(checkpoint, choose_device(device, WORKING_SHARE * width * _count(checkpoint.base)))

    @property
    def identity(self) -> str:
        # Weights that are trainable but untouched are sampled as they were before, so the name holds.
        weights = self.checkpoint.base | self._changed()
        return f"{self.recipe.model}-{sampled_digest(weights, self.recipe.model_dump_json())}"

    def check_prompt(self, prompt: str) -> None:
        self.checkpoint.prompter.check(prompt)

    def act(self, obs: Arrays, prompts: Sequence[str], rngs: Sequence[np.random.Generator]) -> Arrays:
        noise = flow.draw_noise(rngs, self.noise_shape)
        return {"actions": self.decode(obs, prompts, noise), "noise": noise}

    def decode(self, obs: Arrays, prompts: Sequence[str], noise: np.ndarray) -> np.ndarray:
        return self.plan(obs, prompts, noise)[:, : self.replan]

    def plan(self, obs: Arrays, prompts: Sequence[str], noise: np.ndarray) -> np.ndarray:
        """The whole horizon, of which `decode` gives the part to execute."""
        return self._sample(obs, prompts, {"noise": noise}, None)["actions"]

    def explore(
        self, obs: Arrays, prompts: Sequence[str], rngs: Sequence[np.random.Generator], noise_level: float
    ) -> Arrays:
        drawn = self.engine.sde(noise_level).draw(rngs, self.noise_shape)
        decided = self._sample(obs, prompts, drawn, noise_level)
        return decided | {"actions": decided["actions"][:, : self.replan], "noise": drawn["noise"]}

    def log_probs(
        self, obs: Arrays, prompt_sets: Sequence[Sequence[str]], decisions: Arrays, noise_level: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self.trainable_parameters()
        transition = {key: self.engine.tensor(decisions[key]) for key in flow.TRANSITION}
        time = flow.times(transition["sde_step"], self.recipe.steps)
        velocities, value = self._velocities(obs, prompt_sets, transition["sde_from"], time, any_time=False)
        sde = self.engine.sde(noise_level)
        return torch.stack([sde.log_prob(_constant(velocity), transition) for velocity in velocities]), value

    def cloning_loss(self, batch: CloningBatch, generator: torch.Generator) -> torch.Tensor:
        self.trainable_parameters()
        scores = self.recipe.actions.normalise(batch.actions - self._origin(batch.obs))
        padded = np.pad(scores, ((0, 0), (0, 0), (0, self.noise_shape[1] - ACTION_SIZE)))

        def velocity(x: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
            return self._velocities(batch.obs, [batch.prompts], x, time, any_time=True)[0][0]

        return flow.matching_loss(velocity, self.engine.tensor(padded), generator)

    def trainable_parameters(self) -> list[torch.nn.Parameter]:
        if not self.engine.network.trainable:
            checkpoint, options = self.checkpoint, self.checkpoint.options
            weights, everything = checkpoint.base | checkpoint.changed, options.train == "full"
            trained = {name: weights[name] for name in weights if everything or not name.startswith(VLM)}
            need = TRAINING_BYTES * _count(trained)
            if options.train == "lora":
                factors = lora.new_factors(checkpoint.base, options.rank or LORA_RANK) | checkpoint.changed
                trained = factors | {name: weights[name] for name in weights if name + lora.UP in factors}
                need = TRAINING_BYTES * _count(factors) + ADAPTED_BYTES * _count(trained)
            if self.engine.network.device.type == "cuda":
                gpus.claim_more(need + self.engine.cache.capacity * (not everything))
            self.engine.unfreeze(trained)
        return list(self.engine.network.trainable.values())

    def value_parameters(self) -> list[torch.nn.Parameter]:
        return list(self.engine.value_head.parameters())

    def learn_instructions(self, prompts: Sequence[str]) -> None:
        for prompt in prompts:
            self.check_prompt(prompt)
        self.instructions = sorted({*self.instructions, *prompts})

    def save(self, directory: Path) -> None:
        head, instructions = self.engine.value_head.state_dict(), tuple(self.instructions)
        now = dataclasses.replace(
            self.checkpoint, changed=self._changed(), value_head=head, instructions=instructions
        )
        now.save(directory)

    def _changed(self) -> Tensors:
        return lora.in_effect(self.checkpoint.changed | dict(self.engine.network.trainable))

    def _sample(
        self, obs: Arrays, prompts: Sequence[str], drawn: Arrays, noise_level: float | None
    ) -> Arrays:
        state = self._state(obs)
        arrays = {"state": state, **drawn}
        outputs = self.engine.sample(self._frames(obs), self._tokens(prompts, state), arrays, noise_level)
        decided = {name: values.cpu().numpy() for name, values in outputs.items()}
        return decided | {
            "actions": self.recipe.actions.restore(decided["actions"][..., :ACTION_SIZE]) + self._origin(obs)
        }

    def _velocities(
        self,
        obs: Arrays,
        prompt_sets: Sequence[Sequence[str]],
        x: torch.Tensor,
        time: torch.Tensor,
        any_time: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        state = self._state(obs)
        token_sets = [self._tokens(prompts, state) for prompts in prompt_sets]
        return self.engine.velocities(
            self._frames(obs), token_sets, self.engine.tensor(state), x, time, any_time
        )

    def _frames(self, obs: Arrays) -> np.ndarray:
        return camera_frames(obs)[:, ::-1].copy() if self.recipe.wrist_first else camera_frames(obs)

    def _state(self, obs: Arrays) -> np.ndarray:
        return self.recipe.state.normalise(state_vector(obs))

    def _tokens(self, prompts: Sequence[str], state: np.ndarray) -> list[Tokens]:
        return [
            self.checkpoint.prompter.encode(prompt, row) for prompt, row in zip(prompts, state, strict=True)
        ]

    def _origin(self, obs: Arrays) -> np.ndarray:
        return self.recipe.relative * action_origin(state_vector(obs))[:, None]


def _count(weights: Tensors) -> int:
    return sum(tensor.numel() for tensor in weights.values())


def _constant(velocity: torch.Tensor) -> flow.Velocity:
    return lambda x, time: velocity


def _is_tuned(device: torch.device) -> bool:
    setting = os.environ.get("CTXRL_TUNED", "")
    if setting not in ("", "0", "1"):
        raise UsageError(f"CTXRL_TUNED must be 0 or 1, not {setting!r}")
    return setting == "1" if setting else device.type == "cuda"


def _dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    has_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return torch.bfloat16 if has_bfloat16 else torch.float32
