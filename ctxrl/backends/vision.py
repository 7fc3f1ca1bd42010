"""Image encoders from the Hugging Face hub or a folder: any ResNet or ViT that `AutoModel` loads."""

import hashlib
import math
from collections import OrderedDict
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ctxrl.backends.devices import choose_device
from ctxrl.backends.hub import PROCESSOR_FILES, load_pretrained, pinned
from ctxrl.core.errors import UsageError
from ctxrl.core.nets.vision import THUMBNAILS, Encoders
from ctxrl.core.protocols import Encoder
from ctxrl.core.settings import NO_ENCODER, THUMBNAIL

SIDE = 128
GRID = 2  # Features are pooled to this many cells a side, so that they still say where things are.
REMEMBERED_FRAMES = 65_536
# Fixed, because products round differently in other shapes. A CPU gains nothing from batches.
BATCH = {"cpu": 1, "cuda": 32}


class ImageEncoder:
    def __init__(self, name: str, device: torch.device) -> None:
        def load(transformers: Any, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            model = transformers.AutoModel.from_pretrained(**arguments, dtype=torch.float32)
            if model.main_input_name != "pixel_values":
                raise UsageError(f"{name} is not an image encoder; name a ResNet or a ViT")
            return model, transformers.ImageProcessingMixin.get_image_processor_dict(**arguments)[0]

        model, statistics = load_pretrained("the image encoder", name, PROCESSOR_FILES, load)
        self.name, self._device, self._model = pinned(name), device, model.to(device)
        self._known: OrderedDict[bytes, np.ndarray] = OrderedDict()
        self._mean, self._spread = (
            torch.tensor(statistics[key], device=device)[:, None, None] for key in ("image_mean", "image_std")
        )

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        digests = [hashlib.sha256(np.ascontiguousarray(frame).data).digest() for frame in frames]
        new = {digest: row for row, digest in enumerate(digests) if digest not in self._known}
        self._known.update(zip(new, self._encode(frames[list(new.values())]), strict=True))
        features = np.stack([self._known[digest] for digest in digests])
        for digest in digests:
            self._known.move_to_end(digest)
        while len(self._known) > REMEMBERED_FRAMES:
            self._known.popitem(last=False)
        return features

    @torch.no_grad()
    def _encode(self, frames: np.ndarray) -> list[np.ndarray]:
        size, features = BATCH[self._device.type], []
        for start in range(0, len(frames), size):
            rows = np.minimum(np.arange(start, start + size), len(frames) - 1)
            pixels = torch.from_numpy(frames[rows]).to(self._device).permute(0, 3, 1, 2) / 255
            pixels = F.interpolate(pixels, (SIDE, SIDE), mode="bilinear", antialias=True)
            pooled = F.adaptive_avg_pool2d(self._map((pixels - self._mean) / self._spread), GRID)
            features += list(pooled.flatten(1).half().cpu().numpy())
        return features[: len(frames)]

    def _map(self, pixels: torch.Tensor) -> torch.Tensor:
        """[batch, channels, rows, columns]"""
        if not hasattr(self._model.config, "patch_size"):
            return self._model(pixels).last_hidden_state
        tokens = self._model(pixels, interpolate_pos_encoding=True).last_hidden_state
        side = math.isqrt(tokens.shape[1])  # Class and register tokens come first.
        return tokens[:, -side * side :].mT.unflatten(2, (side, side))


_loaded: dict[tuple[str, torch.device], ImageEncoder] = {}


def _shared(name: str, device: torch.device) -> Encoder:
    if name == THUMBNAIL:
        return THUMBNAILS
    encoder = _loaded.get((pinned(name), device)) or ImageEncoder(name, device)
    return _loaded.setdefault((encoder.name, device), encoder)


def encoders(device: str) -> Encoders:
    """One of each in the process, so that the policy, critics and discriminator encode a frame once."""
    return lambda name: _shared(name, choose_device(device))


def choose_encoder(name: str, frames: bool, device: str) -> Encoder | None:
    return _shared(name, choose_device(device)) if frames and name != NO_ENCODER else None
