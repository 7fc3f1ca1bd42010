"""A user's policy as a `Policy`. It has the attributes of whichever protocols its own methods allow."""

from __future__ import annotations

import fnmatch
import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import Field, PositiveInt

from ctxrl.backends.policies.python.link import Link, MissingKeyError
from ctxrl.backends.policies.python.spec import Spec
from ctxrl.backends.policies.specs import validated
from ctxrl.backends.robots.widowx.config import Convention
from ctxrl.core.episode import derive_seed
from ctxrl.core.errors import UsageError
from ctxrl.core.files import write_json
from ctxrl.core.protocols import TURN, Arrays, CloningBatch, ObsMode, View, is_image
from ctxrl.core.settings import Settings

if TYPE_CHECKING:
    import torch

    from ctxrl.backends.policies.python.weights import SharedWeights

FAMILY, WEIGHTS = "python", "weights.safetensors"


class Traits(Settings):
    """The attributes that a user's policy may have."""

    has_memory: bool
    obs: ObsMode | None = None
    image_size: int = Field(default=View.image_size, ge=16, le=1024)
    obs_keys: list[str] | None = None  # They may hold wildcards.
    action_convention: Convention | None = None
    instructions: list[str] = Field(default_factory=list)
    noise_shape: tuple[PositiveInt, PositiveInt] | None = None
    horizon: int | None = Field(default=None, ge=1, le=1000)
    history: int = Field(default=0, ge=0, le=100)
    cloning_batch: int = Field(default=64, ge=1)
    cloning_rate: float = Field(default=1e-4, gt=0)


class PythonPolicy:
    batch_size: int | None = None

    def __init__(self, spec: Spec, link: Link) -> None:
        self.spec, self._link, options = spec, link, spec.options
        self._traits = traits = validated(Traits, link.call("describe"), f"{link.name} has a bad")
        self.view = View(options.obs or traits.obs or "state", options.image_size or traits.image_size)
        self.action_convention: str | None = options.convention or traits.action_convention
        self.instructions: Sequence[str] = traits.instructions
        self.has_memory, self.history = traits.has_memory, traits.history
        self.obs_keys: Sequence[str] = []  # Until it has met an observation.
        self._chunk: tuple[int, ...] | None = None
        if traits.noise_shape:
            self.noise_shape: tuple[int, ...] = traits.noise_shape
        if traits.horizon:
            self.horizon, self.cloning_batch = traits.horizon, traits.cloning_batch
            self.cloning_rate = traits.cloning_rate

    @property
    def identity(self) -> str:
        trained = self._trained.digest() if self._trained else ""
        code = (self.spec.options.sha256 or "")[:12] + f"{derive_seed(self.spec.name):08x}"[:4]
        return "-".join(filter(None, (self.spec.prefix.removesuffix(":"), code, trained)))

    def adopt(self, view: View) -> None:
        """Unless it says that it reads only the state, it is taken to need the frames that it is given."""
        if view.obs == "pixels" and (self.spec.options.obs or self._traits.obs) != "state":
            self.view, self.spec = view, self.spec.updated(obs=view.obs, image_size=view.image_size)

    def meet(self, keys: Iterable[str]) -> None:
        """Settle which of these observations it reads."""
        shown = [key for key in keys if key != TURN and (self.view.obs == "pixels" or not is_image(key))]
        patterns = self._traits.obs_keys or ["*"]
        for key in (key for key in patterns if "*" not in key and key not in shown):
            raise self._lacking(key, shown)
        self.obs_keys = sorted({key for pattern in patterns for key in fnmatch.filter(shown, pattern)})

    def act(self, obs: Arrays, prompts: Sequence[str], rngs: Sequence[np.random.Generator]) -> Arrays:
        if not self._traits.noise_shape:
            return {"actions": self._infer(obs, prompts, [int(rng.integers(2**32)) for rng in rngs], None)}
        noise = np.stack([rng.standard_normal(self.noise_shape, np.float32) for rng in rngs])
        return {"actions": self.decode(obs, prompts, noise), "noise": noise}

    def decode(self, obs: Arrays, prompts: Sequence[str], noise: np.ndarray) -> np.ndarray:
        return self._infer(
            obs, prompts, [derive_seed(row.tobytes()) for row in noise], noise.astype(np.float32)
        )

    def cloning_loss(self, batch: CloningBatch, generator: torch.Generator) -> torch.Tensor:
        obs = {key: values for key, values in batch.obs.items() if key.partition("/")[0] in self.obs_keys}
        seed = generator.initial_seed() % 2**32
        return self._weights.loss(
            obs=obs, prompts=[*batch.prompts], actions=batch.actions.astype(np.float32), seed=seed
        )

    def trainable_parameters(self) -> list[torch.nn.Parameter]:
        return [self._weights.flat]

    def learn_instructions(self, prompts: Sequence[str]) -> None:
        self.instructions = sorted({*self.instructions, *prompts})

    def save(self, directory: Path) -> None:
        trained = bool(self._trained and self._trained.digest())
        if trained:
            self._weights.save(directory / WEIGHTS)
        known = {"obs_keys": self.obs_keys, "instructions": self.instructions, "trained": trained}
        write_json(directory / "policy.json", {"family": FAMILY, "spec": str(self.spec), **known})

    def restore(self, directory: Path, description: dict[str, Any]) -> None:
        self.obs_keys, self.instructions = description["obs_keys"], description["instructions"]
        if description["trained"]:
            self._weights.load(directory / WEIGHTS)

    def export(self, folder: Path) -> None:
        self._weights.hand_over()
        self._link.call("export", folder=str(folder))

    @functools.cached_property
    def _weights(self) -> SharedWeights:
        from ctxrl.backends.policies.python.weights import SharedWeights  # Evaluation needs no torch.

        return SharedWeights(self._link)

    @property
    def _trained(self) -> SharedWeights | None:
        return vars(self).get("_weights")

    def _infer(
        self, obs: Arrays, prompts: Sequence[str], seeds: list[int], noise: np.ndarray | None
    ) -> np.ndarray:
        if not self.obs_keys or not set(self.obs_keys) <= obs.keys():
            self.meet(obs)
        if self._trained:
            self._trained.hand_over()
        seen = {key: obs[key] for key in self.obs_keys}
        try:
            actions = self._link.call(
                "infer", obs=seen, prompts=[*prompts], seeds=seeds, noise=noise, turns=obs.get(TURN)
            )
        except MissingKeyError as error:
            raise self._lacking(error.key, self.obs_keys, str(error)) from None
        if actions.shape[1:] != (self._chunk or actions.shape[1:]):
            raise UsageError(f"{self._link.name}: infer must give the same number of actions every time")
        self._chunk = actions.shape[1:]
        return actions

    def _lacking(self, key: str, keys: Sequence[str], problem: str = "") -> UsageError:
        advice = "; for frames, give --obs pixels" if is_image(key) and self.view.obs == "state" else ""
        problem = problem or f"{self._link.name} reads {key!r}"
        return UsageError(f"{problem}; the observation holds {', '.join(keys)} and prompt{advice}")
