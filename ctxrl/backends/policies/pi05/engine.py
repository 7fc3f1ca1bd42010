"""Running the network on any number of rows, in bounded memory and with no work done twice."""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ctxrl.backends.openpi_keys import ACTION_SIZE, STATE_SIZE, fit
from ctxrl.backends.policies.pi05.cache import PrefixCache
from ctxrl.backends.policies.pi05.network import Network, Prefix
from ctxrl.backends.policies.pi05.recipe import Recipe
from ctxrl.backends.policies.pi05.replay import Replayer
from ctxrl.backends.policies.pi05.text import Tokens
from ctxrl.core.nets import flow
from ctxrl.core.nets.observations import mlp
from ctxrl.core.nets.tensors import Tensors
from ctxrl.core.protocols import Arrays

PASS_ROWS = 64
TOKEN_STEP = 8  # Prompts are padded to a multiple, for aligned matrices and few graphs.
PREFIX_ROWS = 16  # A prefix's activations take about 60 MB a row.
FULL_TRAINING_ROWS = 32
VALUE_WIDTHS = (1024, 512, 256)


class Engine:
    def __init__(self, network: Network, recipe: Recipe, cache_bytes: int, tuned: bool) -> None:
        self.network, self._recipe, self._tuned = network, recipe, tuned
        self.cache, self.replayer = PrefixCache(cache_bytes), self._new_replayer()
        self.value_head = _value_head(network.width).to(network.device)

    def unfreeze(self, weights: Tensors) -> None:
        self.network.unfreeze(weights)
        self.replayer = self._new_replayer()  # The old graphs read the old tensors.

    def sde(self, noise_level: float) -> flow.Sde:
        return flow.Sde(self._recipe.steps, noise_level, (self._recipe.replan, ACTION_SIZE))

    @torch.no_grad()
    def sample(
        self, frames: np.ndarray, tokens: Sequence[Tokens], arrays: Arrays, noise_level: float | None = None
    ) -> Tensors:
        """`arrays` holds `state` and `noise`, and with a noise level the rest of what the SDE draws."""
        self.cache.clear()  # A rollout means that the last update is over.

        def denoise(inputs: Tensors) -> Tensors:
            return self._denoise(inputs, noise_level)

        results = []
        for rows in _sampling_passes(len(frames)):
            inputs = {name: self.tensor(values[rows]) for name, values in arrays.items()}
            inputs |= {"pixels": self._pixels(frames[rows]), **self._text(tokens[rows])}
            results.append(self.replayer(noise_level, denoise, inputs) if self._tuned else denoise(inputs))
        return {name: torch.cat([result[name] for result in results]) for name in results[0]}

    def velocities(
        self,
        frames: np.ndarray,
        token_sets: Sequence[Sequence[Tokens]],
        state: Tensor,
        x: Tensor,
        time: Tensor,
        any_time: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """With gradients: the velocity [sets, batch, horizon, action], and the value under the first set."""

        def one_pass(rows: slice) -> tuple[Tensor, Tensor]:
            prefixes = self._prefixes(frames[rows], [tokens[rows] for tokens in token_sets])

            def find() -> Tensor:
                expert = self.network.expert()
                fields = [self.network.velocity(expert, prefix, state[rows], any_time) for prefix in prefixes]
                return torch.stack([at(x[rows], time[rows]) for at in fields])

            found = find()
            if self._tuned and found.requires_grad and not any_time:
                # Blocks compiled for gradients round otherwise, so the values come from the rollout's.
                with torch.no_grad():
                    as_in_rollouts = find()
                found = as_in_rollouts + (found - found.detach())
            return found, self._value(prefixes[0], state[rows])

        runs = _slices(len(frames), PASS_ROWS if self.network.prefix_is_frozen else FULL_TRAINING_ROWS)
        if len(runs) == 1:
            return one_pass(runs[0])
        # Holding every pass until the backward one would take memory without bound, so each is run again.
        found, values = zip(*(checkpoint(one_pass, rows, use_reentrant=False) for rows in runs), strict=True)
        return torch.cat(found, dim=1), torch.cat(values)

    def tensor(self, values: np.ndarray) -> Tensor:
        dtype = torch.float32 if values.dtype.kind == "f" else torch.long
        return self._upload(torch.tensor(values, dtype=dtype))

    def _upload(self, tensor: Tensor) -> Tensor:
        """From pinned memory, the host need not wait for the work that the GPU still has queued."""
        device = self.network.device
        return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)

    def _new_replayer(self) -> Replayer:
        return Replayer(self.network.device, PREFIX_ROWS * self.network.working_bytes)

    def _denoise(self, inputs: Tensors, noise_level: float | None) -> Tensors:
        network, noise = self.network, inputs["noise"]
        parts = zip(
            *(inputs[name].split(PREFIX_ROWS) for name in ("pixels", "tokens", "lengths")), strict=True
        )
        prefix = Prefix.join([network.read(network.see(pixels), *text) for pixels, *text in parts])
        velocity = network.velocity(network.expert(), prefix, inputs["state"])
        if noise_level is None:
            return {"actions": flow.integrate(velocity, noise, network.steps)}
        actions, record = self.sde(noise_level).sample(velocity, noise, inputs["step"], inputs["kick"])
        return {"actions": actions, "value": self._value(prefix, inputs["state"]), **record}

    def _prefixes(self, frames: np.ndarray, token_sets: Sequence[Sequence[Tokens]]) -> list[Prefix]:
        """One for each set of prompts. The cameras are seen once for them all."""
        network = self.network
        if not network.prefix_is_frozen:
            seen = network.see(self._pixels(frames))
            return [network.read(seen, **self._text(tokens)) for tokens in token_sets]
        looks = [hashlib.sha256(np.ascontiguousarray(row).data).digest() for row in frames]
        key_sets = [list(zip(looks, tokens, strict=True)) for tokens in token_sets]
        known = {key: held for keys in key_sets for key in keys if (held := self.cache.get(key))}
        unseen = {key[0]: row for keys in key_sets for row, key in enumerate(keys) if key not in known}
        for rows in _runs(list(unseen.values()), PREFIX_ROWS):
            with torch.no_grad():
                seen = network.see(self._pixels(frames[rows]))
            places = {looks[row]: place for place, row in enumerate(rows)}
            for keys in key_sets:  # Set by set, so that short prompts are not padded to long ones.
                missing = list(dict.fromkeys(key for key in keys if key[0] in places and key not in known))
                for run in _runs(missing, PREFIX_ROWS):
                    with torch.no_grad():
                        text = self._text([tokens for _, tokens in run])
                        chosen = self.tensor(np.array([places[look] for look, _ in run]))
                        prefix = network.read(seen[chosen], **text)
                    for row, key in enumerate(run):
                        known[key] = Prefix(*(part[row : row + 1] for part in prefix))
                        self.cache.offer(key, known[key])
        # The padding follows from these prompts alone, whichever batch a cached prefix came from.
        widths = [network.camera_tokens * frames.shape[1] + self._slots(tokens) for tokens in token_sets]
        return [
            Prefix.join([known[key].widened(width - known[key].tokens) for key in keys])
            for keys, width in zip(key_sets, widths, strict=True)
        ]

    def _value(self, prefix: Prefix, state: Tensor) -> Tensor:
        return self.value_head(torch.cat([prefix.summary, state], dim=1))[:, 0]

    def _pixels(self, frames: np.ndarray) -> Tensor:
        on_device = self._upload(torch.from_numpy(frames))
        return fit(on_device, self.network.image_size, self._recipe.mirror, self._recipe.resize == "pil")

    def _text(self, rows: Sequence[Tokens]) -> Tensors:
        slots = self._slots(rows)
        padded = np.array([tokens + (0,) * (slots - len(tokens)) for tokens in rows])
        return {"tokens": self.tensor(padded), "lengths": self.tensor(np.array([*map(len, rows)]))}

    def _slots(self, rows: Sequence[Tokens]) -> int:
        longest = max(map(len, rows))
        return longest + -longest % TOKEN_STEP if self._tuned else longest


def _sampling_passes(rows: int) -> list[slice]:
    """Whole passes, then the rest in small ones: few sizes need a graph, and no row is padding."""
    whole = rows - rows % PASS_ROWS
    return _slices(whole, PASS_ROWS) + _slices(rows, PREFIX_ROWS, first=whole)


def _slices(rows: int, size: int, first: int = 0) -> list[slice]:
    return [slice(start, start + size) for start in range(first, rows, size)]


def _runs[Row](rows: Sequence[Row], size: int) -> list[Sequence[Row]]:
    return [rows[part] for part in _slices(len(rows), size)]


def _value_head(width: int) -> nn.Module:
    with torch.random.fork_rng(devices=[]):  # The same start in every process, so that a run can resume.
        torch.default_generator.manual_seed(0)
        return mlp(width + STATE_SIZE, *(min(size, width) for size in VALUE_WIDTHS), 1)
