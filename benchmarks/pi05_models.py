"""Pi0.5 at its real widths with random weights: as plain transformers runs it, and as ctxrl does."""

import zlib
from typing import Any, cast

import numpy as np
import torch
import transformers

from ctxrl.backends.policies.pi05.checkpoint import Checkpoint
from ctxrl.backends.policies.pi05.options import Options
from ctxrl.backends.policies.pi05.policy import Pi05Policy
from ctxrl.backends.policies.pi05.recipe import PRESETS, Recipe
from ctxrl.backends.policies.pi05.statistics import Scaling
from ctxrl.backends.policies.pi05.text import Prompter, Tokens
from ctxrl.core.nets.tensors import Tensors
from ctxrl.core.protocols import Arrays

HORIZON, PATCHES, TEXT_SLOTS = 10, 256, 200
PROMPTS = (
    "pick up the black bowl next to the ramekin and place it on the plate",
    "put the dark bowl on the plate",
)


class WordPrompter:
    """A token for each word, as PaliGemma's tokenizer nearly gives on LIBERO. That one is gated."""

    def encode(self, prompt: str, state: np.ndarray | None = None) -> Tokens:
        return (2, *(3 + zlib.crc32(word.encode()) % 1000 for word in prompt.split()), 108)[:TEXT_SLOTS]


def empty_model() -> Any:
    with torch.device("meta"):
        model = transformers.PI05ForConditionalGeneration(transformers.PI05Config(chunk_size=HORIZON))
    model.model.dit.embed_tokens = None  # The expert reads no tokens.
    return model.eval()


def random_weights(device: torch.device) -> Tensors:
    """In bfloat16, on the host. At this scale the gates are open, so every layer shows in the actions."""
    generator, weights = torch.Generator(device).manual_seed(0), {}
    for name, weight in empty_model().named_parameters():
        spread = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.5
        drawn = torch.randn(weight.shape, generator=generator, device=device)
        weights[name] = (spread * drawn).bfloat16().cpu()
    return weights


def plain_model(weights: Tensors, device: torch.device, dtype: torch.dtype) -> Any:
    with device:  # Not on the meta device, where its buffers would hold nothing.
        model = transformers.PI05ForConditionalGeneration(empty_model().config).eval()
    model.model.dit.embed_tokens = None
    for name, weight in model.named_parameters():
        weight.data = weights[name].to(device).to(dtype)
        weight.requires_grad_(not name.startswith("model.vlm."))
    return model


def ctxrl_policy(weights: Tensors, device: torch.device, steps: int) -> Pi05Policy:
    state, actions = (Scaling(centre=[0] * size, scale=[scale] * size) for size, scale in ((8, 1), (7, 0.1)))
    recipe = Recipe(
        **PRESETS["pi05_libero"], token_limit=TEXT_SLOTS, replan=5, steps=steps, state=state, actions=actions
    )
    options = Options(dtype="bfloat16")
    checkpoint = Checkpoint("random", options, recipe, cast(Prompter, WordPrompter()), weights, "random")
    return Pi05Policy(checkpoint, device)


def observations(rows: int) -> Arrays:
    rng = np.random.default_rng(0)
    return {
        "agentview_image": rng.integers(256, size=(rows, 256, 256, 3), dtype=np.uint8),
        "robot0_eye_in_hand_image": rng.integers(256, size=(rows, 256, 256, 3), dtype=np.uint8),
        "robot0_eef_pos": rng.normal(size=(rows, 3)),
        "robot0_eef_quat": np.tile([1.0, 0, 0, 0], (rows, 1)),
        "robot0_gripper_qpos": np.zeros((rows, 2)),
    }


def plain_inputs(model: Any, pixels: torch.Tensor, prompt: str, padded: bool) -> Tensors:
    """`pixels` holds the two real cameras. `padded` adds openpi's masked camera and 200 text slots."""
    text = WordPrompter().encode(prompt)
    gap, tail = (PATCHES, TEXT_SLOTS - len(text)) if padded else (0, 0)
    ids = [model.config.vlm_config.image_token_id] * 2 * PATCHES + [0] * gap + [*text] + [0] * tail
    tokens = torch.tensor(ids, device=pixels.device).repeat(len(pixels), 1)
    cameras = torch.tensor([True, True, False][: 2 + padded], device=pixels.device).repeat(len(pixels), 1)
    return {
        "input_ids": tokens,
        "attention_mask": (tokens != 0).long(),
        "pixel_values": torch.cat([pixels, -torch.ones_like(pixels[:, :1])], dim=1) if padded else pixels,
        "pixel_attention_mask": cameras,
    }
