"""A frozen base policy, with a small learned network that changes what it does."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch

from ctxrl.core.files import write_json
from ctxrl.core.nets.saved import Saved
from ctxrl.core.nets.tensors import fingerprint
from ctxrl.core.protocols import (
    Arrays,
    CloneablePolicy,
    CloningBatch,
    Policy,
    View,
    check_prompt,
    encoder_of,
    has_memory,
    history_of,
)


class Adapted[Network: Saved](ABC):
    """It can be cloned into if its base can: that trains the base, and leaves the network as it is."""

    network_type: ClassVar[type[Saved]]

    def __init__(self, base: Policy, network: Network, view: View, exploring: bool = False) -> None:
        self.base, self.network, self.exploring = base, network, exploring
        self.view = view if network.obs_encoder.encoder else base.view
        self.action_convention, self.instructions = base.action_convention, base.instructions
        self.batch_size, self.has_memory, self.history = base.batch_size, has_memory(base), history_of(base)
        if isinstance(base, CloneablePolicy):
            self.horizon, self.cloning_batch = base.horizon, base.cloning_batch
            self.cloning_rate = base.cloning_rate
            self.obs_keys = sorted({*base.obs_keys, *network.obs_encoder.sizes})
            self.trainable_parameters = base.trainable_parameters
            if network.obs_encoder.encoder is encoder_of(base):
                self.encoder = network.obs_encoder.encoder

    @property
    def identity(self) -> str:
        return f"{self.base.identity}+{self.network.family}-{fingerprint(self.network)}"

    @abstractmethod
    def act(self, obs: Arrays, prompts: Sequence[str], rngs: Sequence[np.random.Generator]) -> Arrays: ...

    def check_prompt(self, prompt: str) -> None:
        check_prompt(self.base, prompt)

    def save(self, directory: Path) -> None:
        self.base.save(directory / "base")
        self.network.save(directory)
        write_json(
            directory / "policy.json", {"family": self.network.family, "view": dataclasses.asdict(self.view)}
        )

    def cloning_loss(self, batch: CloningBatch, generator: torch.Generator) -> torch.Tensor:
        assert isinstance(self.base, CloneablePolicy)
        return self.base.cloning_loss(batch, generator)

    def learn_instructions(self, prompts: Sequence[str]) -> None:
        assert isinstance(self.base, CloneablePolicy)
        self.base.learn_instructions(prompts)
        self.instructions = self.base.instructions

    @torch.no_grad()
    def consult(
        self, function: Callable[..., torch.Tensor], obs: Arrays, prompts: Sequence[str], *arrays: np.ndarray
    ) -> np.ndarray:
        """`function` of the encoded observations and `arrays`."""
        # Under a base that takes any batch, rows go one by one, so that rounding cannot depend on the batch.
        groups = [slice(None)] if self.batch_size else [slice(row, row + 1) for row in range(len(prompts))]
        return np.concatenate(
            [
                function(
                    self.network.obs_encoder({key: obs[key][rows] for key in obs}, prompts[rows]),
                    *(torch.tensor(values[rows], dtype=torch.float32) for values in arrays),
                )
                for rows in groups
            ]
        )
