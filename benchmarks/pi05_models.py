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
from ctxrl.core.protocols import Arrays
from ctxrl.core.tensors import Tensors

FULL_DEPTH, HORIZON, PATCHES, TEXT_SLOTS = 18, 10, 256, 200
PROMPTS = (
    "pick up the black bowl next to the ramekin and place it on the plate",
    "put the dark bowl on the plate",
)


class WordPrompter:
    """A token for each word, as PaliGemma's tokenizer nearly gives on LIBERO. That one is gated."""

    def encode(self, prompt: str, state: np.ndarray | None = None) -> Tokens:
        return (2, *(3 + zlib.crc32(word.encode()) % 1000 for word in prompt.split()), 108)[:TEXT_SLOTS]


def new_model(depth: int, device: torch.device) -> Any:
    """`depth` is the language model's and the expert's. The vision tower shrinks in proportion."""
    config: Any = transformers.PI05Config(chunk_size=HORIZON)
    config.vlm_config.text_config.num_hidden_layers = config.dit_config.num_hidden_layers = depth
    config.vlm_config.vision_config.num_hidden_layers = depth * 3 // 2
    with device:
        model = transformers.PI05ForConditionalGeneration(config).eval()
    for name, weight in model.named_parameters():
        weight.data = weight.data.bfloat16().normal_(0, 0.02)  # Buffers stay in float32.
        weight.requires_grad_(not name.startswith("model.vlm."))
    return model


def ctxrl_policy(weights: Tensors, depth: int, device: torch.device, steps: int) -> Pi05Policy:
    state, actions = (Scaling(centre=[0] * size, scale=[scale] * size) for size, scale in ((8, 1), (7, 0.1)))
    recipe = Recipe(
        **PRESETS["pi05_libero"], token_limit=TEXT_SLOTS, replan=5, steps=steps, state=state, actions=actions
    )
    options = Options(dtype="bfloat16")
    checkpoint = Checkpoint("random", options, recipe, cast(Prompter, WordPrompter()), weights, "random")
    return Pi05Policy(checkpoint, device, new_model(depth, torch.device("meta")))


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
