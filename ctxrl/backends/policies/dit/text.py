"""Prompts as vectors, from a frozen pretrained encoder."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ctxrl.backends.hub import TOKENIZER_FILES, load_pretrained
from ctxrl.core.errors import UsageError


class TextEncoder:
    """Remembers every vector. A checkpoint brings those of its own instructions, which so need no model."""

    def __init__(self, model: str, known: dict[str, torch.Tensor]) -> None:
        self.model, self._known = model, known

    def __call__(self, prompts: Sequence[str]) -> torch.Tensor:
        """[prompts, size], each of length 1"""
        for prompt in set(prompts) - self._known.keys():
            self._known[prompt] = self._encode(prompt)
        return torch.stack([self._known[prompt] for prompt in prompts])

    @torch.no_grad()
    def _encode(self, prompt: str) -> torch.Tensor:
        # One at a time, so that a vector does not depend on its neighbours in a batch.
        tokenizer, encoder = _load(self.model)
        tokens = tokenizer(prompt, return_tensors="pt")
        if tokens["input_ids"].shape[1] > tokenizer.model_max_length:
            raise UsageError(f"a prompt is over {self.model}'s limit of {tokenizer.model_max_length} tokens")
        return torch.nn.functional.normalize(
            encoder(**tokens).last_hidden_state[0].float().mean(dim=0), dim=0
        )


@functools.cache
def _load(model: str) -> tuple[Any, Any]:
    def load(transformers: Any, arguments: dict[str, Any]) -> tuple[Any, Any]:
        tokenizer = transformers.AutoTokenizer.from_pretrained(**arguments)
        return tokenizer, transformers.AutoModel.from_pretrained(**arguments)

    return load_pretrained("the text encoder", model, TOKENIZER_FILES, load)
