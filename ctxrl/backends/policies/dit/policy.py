"""The diffusion transformer as a policy: observations and prompts in, robot actions out."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch

from ctxrl.backends.hub import pinned
from ctxrl.backends.policies.dit.eyes import FEATURES, LARGEST_SHIFT
from ctxrl.backends.policies.dit.network import DiffusionTransformer, Shape
from ctxrl.backends.policies.dit.text import TextEncoder
from ctxrl.core.episode import Episode
from ctxrl.core.errors import UsageError
from ctxrl.core.files import write_json
from ctxrl.core.nets import flow
from ctxrl.core.nets.observations import mlp, state_parts, state_sizes
from ctxrl.core.nets.tensors import fingerprint, load_tensors, restore, save_tensors
from ctxrl.core.nets.vision import THUMBNAILS, Encoders, is_proprioception
from ctxrl.core.protocols import Arrays, CloningBatch, Encoder, View, is_image
from ctxrl.core.utils.threads import use_threads_for

WEIGHTS = "model.safetensors"
STATE_NOISE, PRECISE_STATE_NOISE = 0.1, 0.03
# In demonstrations the scene alone tells what comes next, so a policy learns to ignore its prompt.
# Swapping this share of the scene's features between samples makes the words worth reading.
SCENE_SWAP = 0.2
BATCH, BATCH_OF_FRAMES = 256, 64
UNIT = 1 + 1e-6
TEXT_GAIN = 10.0  # Brings a unit vector's entries near the scale of the state's.


@dataclasses.dataclass(frozen=True)
class Interface:
    """What the network was trained to read and write."""

    state_sizes: dict[str, int]
    action_size: int
    action_convention: str
    text_encoder: str
    text_size: int
    image_encoder: str | None = None
    image_size: int = View.image_size
    # Otherwise the actions that it learned pass ±1, and only the task knows how far they may go.
    unit_actions: bool = True


class DitPolicy:
    update_rows = 1024

    def __init__(
        self,
        shape: Shape,
        interface: Interface,
        text: TextEncoder,
        encoder: Encoder | None,
        device: torch.device,
    ) -> None:
        self.shape, self.interface, self._text, self._device = shape, interface, text, device
        self.encoder = encoder
        self._cameras = [key for key in interface.state_sizes if is_image(key) and encoder is THUMBNAILS]
        sizes = {key: size for key, size in interface.state_sizes.items() if key not in self._cameras}
        self.network = DiffusionTransformer(
            shape, sum(sizes.values()), interface.action_size, interface.text_size, len(self._cameras)
        ).to(device)
        use_threads_for(sum(parameter.numel() for parameter in self.network.parameters()))
        self.view = View("pixels" if encoder else "state", interface.image_size)
        self.batch_size: int | None = 4 if device.type == "cpu" else 32
        self.action_convention: str | None = interface.action_convention
        self.instructions: Sequence[str] = []
        self.obs_keys: Sequence[str] = list(interface.state_sizes)
        self._is_scene = torch.cat(
            [
                torch.full((size,), is_image(key) if encoder else not is_proprioception(key))
                for key, size in (sizes | dict.fromkeys(self._cameras, FEATURES)).items()
            ]
        )
        self.horizon = shape.horizon
        self.noise_shape: tuple[int, ...] = (shape.horizon, interface.action_size)
        self.cloning_rate = 0.2 / shape.width
        self.cloning_batch = BATCH_OF_FRAMES if self._cameras else BATCH

    @classmethod
    def untrained(
        cls,
        shape: Shape,
        episodes: Sequence[Episode],
        text_encoder: str,
        seed: int,
        device: torch.device,
        encoder: Encoder | None = None,
        image_size: int = View.image_size,
    ) -> Self:
        """Random weights, with the sizes and statistics of `episodes`. With `encoder`, it reads cameras."""
        first, text = episodes[0], TextEncoder(text_encoder, {})
        text_size = text([first.summary.prompt]).shape[
            1
        ]  # This fetches the encoder, which has a commit then.
        actions = np.concatenate([episode.actions for episode in episodes])
        interface = Interface(
            state_sizes(first, encoder),
            first.actions.shape[1],
            first.summary.action_convention,
            pinned(text_encoder),
            text_size,
            encoder.name if encoder else None,
            image_size,
            unit_actions=bool(np.abs(actions).max() <= UNIT),
        )
        torch.manual_seed(seed)
        policy = cls(shape, interface, text, encoder, device)
        states = [policy._inputs(episode.obs)[0] for episode in episodes]
        policy.network.state_normaliser.fit(np.concatenate(states))
        policy.network.action_normaliser.fit(actions)
        return policy

    @classmethod
    def load(cls, directory: Path, device: torch.device, encoders: Encoders) -> Self:
        tensors, notes = load_tensors(directory / WEIGHTS)
        if "instruction_vectors" not in tensors:
            raise UsageError(f"the checkpoint {directory / WEIGHTS} lacks instruction_vectors")
        known = dict(zip(notes["instructions"], tensors.pop("instruction_vectors"), strict=True))
        interface = Interface(**notes["interface"])
        text = TextEncoder(interface.text_encoder, known)
        encoder = encoders(interface.image_encoder) if interface.image_encoder else None
        policy = cls(Shape(**notes["shape"]), interface, text, encoder, device)
        restore(policy.network, tensors, directory / WEIGHTS)
        policy.instructions = notes["instructions"]
        return policy

    def save(self, directory: Path) -> None:
        notes = {
            "shape": dataclasses.asdict(self.shape),
            "interface": dataclasses.asdict(self.interface),
            "instructions": self.instructions,
        }
        tensors = self.network.state_dict() | {"instruction_vectors": self._text(self.instructions)}
        save_tensors(directory / WEIGHTS, tensors, notes)
        write_json(directory / "policy.json", {"family": "dit"})

    @property
    def identity(self) -> str:
        return f"dit-{fingerprint(self.network)}"

    def act(self, obs: Arrays, prompts: Sequence[str], rngs: Sequence[np.random.Generator]) -> Arrays:
        noise = flow.draw_noise(rngs, self.noise_shape)
        return {"actions": self.decode(obs, prompts, noise), "noise": noise}

    @torch.no_grad()
    def decode(self, obs: Arrays, prompts: Sequence[str], noise: np.ndarray) -> np.ndarray:
        velocity = self._velocity(self._context(self._state(obs), prompts))
        return self._actions(flow.integrate(velocity, self._tensor(noise), self.shape.denoising_steps))

    @torch.no_grad()
    def explore(
        self, obs: Arrays, prompts: Sequence[str], rngs: Sequence[np.random.Generator], noise_level: float
    ) -> Arrays:
        sde, context = self._sde(noise_level), self._context(self._state(obs), prompts)
        drawn = sde.draw(rngs, self.noise_shape)
        scores, record = sde.sample(self._velocity(context), **self._on_device(drawn))
        record["value"] = self._value_head(context).squeeze(-1)
        kept = {key: values.cpu().numpy() for key, values in record.items()}
        return {"actions": self._actions(scores), "noise": drawn["noise"], **kept}

    def log_probs(
        self, obs: Arrays, prompt_sets: Sequence[Sequence[str]], decisions: Arrays, noise_level: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        sde, state = self._sde(noise_level), self._state(obs)
        transition = self._on_device({key: decisions[key] for key in flow.TRANSITION})
        contexts = [self._context(state, prompts) for prompts in prompt_sets]
        log_probs = torch.stack([sde.log_prob(self._velocity(context), transition) for context in contexts])
        return log_probs, self._value_head(contexts[0].detach()).squeeze(-1)

    def value_parameters(self) -> list[torch.nn.Parameter]:
        return list(self._value_head.parameters())

    @functools.cached_property
    def _value_head(self) -> torch.nn.Module:
        """PPO's alone: it lives in a run's snapshot, not in the policy's checkpoint."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            head = mlp(2 * self.shape.width, self.shape.context_width, 1)
        for parameter in head[-1].parameters():
            torch.nn.init.zeros_(parameter)
        return head.to(self._device)

    def cloning_loss(self, batch: CloningBatch, generator: torch.Generator) -> torch.Tensor:
        shift = (0, 0)
        if self._cameras and not batch.precise:
            shift = (*torch.randint(-LARGEST_SHIFT, LARGEST_SHIFT + 1, (2,), generator=generator).tolist(),)
        state = self._state(batch.obs, shift)
        if not batch.precise:
            swapped = (torch.rand(state.shape, generator=generator) < SCENE_SWAP) & self._is_scene
            donors = torch.randperm(len(state), generator=generator).to(self._device)
            state = torch.where(swapped.to(self._device), state[donors], state)
        blur = PRECISE_STATE_NOISE if batch.precise else STATE_NOISE
        state = state + blur * torch.randn(state.shape, generator=generator).to(self._device)
        actions = self.network.action_normaliser(self._tensor(batch.actions))
        prompts, rows = np.unique(batch.prompts, return_inverse=True)  # A batch repeats a few.
        context = self.network.context(state, self._words(prompts.tolist()), torch.from_numpy(rows))
        loss = flow.matching_loss(self._velocity(context), actions, generator)
        guess = self.network.guess
        return loss + (guess(context) - actions.flatten(1)).abs().mean() if guess else loss

    def check_prompt(self, prompt: str) -> None:
        self._text([prompt])

    def trainable_parameters(self) -> list[torch.nn.Parameter]:
        return list(self.network.parameters())

    def learn_instructions(self, prompts: Sequence[str]) -> None:
        self.instructions = sorted({*self.instructions, *prompts})
        self._text(self.instructions)  # Now, at full precision.

    def _sde(self, noise_level: float) -> flow.Sde:
        return flow.Sde(self.shape.denoising_steps, noise_level, (self.horizon, self.interface.action_size))

    def _actions(self, scores: torch.Tensor) -> np.ndarray:
        actions = self.network.action_normaliser.invert(scores)
        return (actions.clamp(-1, 1) if self.interface.unit_actions else actions).cpu().numpy()

    def _on_device(self, arrays: Arrays) -> dict[str, torch.Tensor]:
        return {key: torch.as_tensor(values, device=self._device) for key, values in arrays.items()}

    def _context(self, state: torch.Tensor, prompts: Sequence[str]) -> torch.Tensor:
        return self.network.context(state, self._words(prompts))

    def _words(self, prompts: Sequence[str]) -> torch.Tensor:
        return TEXT_GAIN * self._text(prompts).to(self._device)

    def _velocity(self, context: torch.Tensor) -> flow.Velocity:
        return functools.partial(self.network.velocity, context)

    def _inputs(self, obs: Arrays) -> tuple[np.ndarray, list[np.ndarray]]:
        """The vector that is normalised, and each camera's thumbnails."""
        parts = state_parts(obs, self.interface.state_sizes, self.encoder)
        nothing = np.empty((len(next(iter(parts.values()))), 0))
        thumbnails = [parts.pop(key) for key in self._cameras]
        return np.concatenate([nothing, *parts.values()], axis=1, dtype=np.float32), thumbnails

    def _state(self, obs: Arrays, shift: tuple[int, ...] = (0, 0)) -> torch.Tensor:
        vector, thumbnails = self._inputs(obs)
        seen = [
            eye(torch.tensor(frames, device=self._device), shift)
            for eye, frames in zip(self.network.eyes, thumbnails, strict=True)
        ]
        return torch.cat([self.network.state_normaliser(self._tensor(vector)), *seen], dim=1)

    def _tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.float32, device=self._device)
