"""Small networks on disk."""

from pathlib import Path
from typing import Any, ClassVar, Self

from torch import nn

from ctxrl.core.nets.observations import ObservationEncoder
from ctxrl.core.nets.tensors import load_tensors, restore, save_tensors
from ctxrl.core.nets.vision import Encoders


class Saved(nn.Module):
    """A network that reads an `ObservationEncoder`, and is rebuilt from that and its other `arguments`."""

    family: ClassVar[str]

    def __init__(self, obs_encoder: ObservationEncoder, **arguments: Any) -> None:
        super().__init__()
        self.situation, self.arguments = obs_encoder, arguments  # Its name in stored weights.

    @property
    def obs_encoder(self) -> ObservationEncoder:
        return self.situation

    @classmethod
    def load(cls, directory: Path, encoders: Encoders) -> Self:
        path = directory / f"{cls.family}.safetensors"
        tensors, notes = load_tensors(path)
        network = cls(ObservationEncoder.described(notes.pop("situation"), encoders), **notes)
        restore(network, tensors, path)
        return network

    def save(self, directory: Path) -> None:
        notes = {"situation": self.obs_encoder.describe(), **self.arguments}
        save_tensors(directory / f"{self.family}.safetensors", self.state_dict(), notes)
