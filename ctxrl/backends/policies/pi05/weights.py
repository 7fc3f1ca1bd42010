"""Between the names that checkpoints give their weights and the model in `transformers`."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from ctxrl.backends.policies.pi05.files import read_tensors
from ctxrl.backends.policies.pi05.recipe import Model
from ctxrl.core.errors import UsageError
from ctxrl.core.nets.tensors import Tensors

VLM, EXPERT = "model.vlm.", "model.dit."
VISION, LANGUAGE = f"{VLM}vision_tower.", f"{VLM}language_model."
EMBEDDING = f"{LANGUAGE}embed_tokens.weight"
OPENPI_EXPERT_HEAD = "paligemma_with_expert.gemma_expert.lm_head.weight"
# Prefixes, as (openpi's, transformers'). The first that fits is used.
NAMES = (
    ("paligemma_with_expert.paligemma.lm_head.weight", EMBEDDING),
    ("paligemma_with_expert.paligemma.model.vision_tower.vision_model.", VISION),
    ("paligemma_with_expert.paligemma.model.", VLM),
    ("paligemma_with_expert.gemma_expert.model.", EXPERT),
    *(
        (name, f"embed_action_time.{name}")
        for name in ("action_in_", "action_time_", "time_mlp_", "state_proj")
    ),
)
WRAPPERS = re.compile(
    r"_orig_mod\.|_fsdp_wrapped_module\.|_checkpoint_wrapped_module\.|^model\.(?!vlm\.|dit\.)"
)
UNUSED = re.compile(rf"value_head\.|noise_head\.|{EXPERT}embed_tokens|{OPENPI_EXPERT_HEAD}|.*\.position_ids$")
PUBLISHED_DEPTHS = {(VISION, 1152): 27, (LANGUAGE, 2048): 18}  # By width.
VISION_HEADS = 16
SAMPLED = 256


def read_weights(files: Iterable[Path]) -> Tensors:
    """Under transformers' names."""
    found = {WRAPPERS.sub("", name): tensor for file in files for name, tensor in read_tensors(file).items()}
    if any(name.startswith("llm.") for name in found):
        raise UsageError(
            "these weights are in RLinf's openpi_rlinf layout; convert them with RLinf's "
            "python -m rlinf.utils.ckpt_convertor.openpi.convert --mode openpi_rlinf_to_openpi_pytorch"
        )
    # The embedding is tied to the head. Where both are stored, the embedding itself comes last and wins.
    names = sorted((name for name in found if not UNUSED.match(name)), key=lambda name: "lm_head" not in name)
    weights = {_renamed(name, NAMES): found[name] for name in names}
    if not any(name.startswith(EXPERT) for name in weights):
        raise UsageError("these are not the weights of Pi0.5 or Pi0: they hold no action expert")
    if model_of(weights) == "pi05":  # LeRobot's first conversions kept some of Pi0's names and layers.
        leftover = re.compile(rf".*state_proj|{EXPERT}.*norm\.weight")
        weights = {
            name.replace("action_time_mlp", "time_mlp"): tensor
            for name, tensor in weights.items()
            if not leftover.match(name)
        }
    return weights


def our_name(stored: str) -> str | None:
    """Of one weight in an adapter. None if the model has no use for it."""
    name = WRAPPERS.sub("", stored)
    return None if UNUSED.match(name) else _renamed(name, NAMES)


def openpi_name(name: str) -> str:
    return _renamed(name, [(ours, theirs) for theirs, ours in NAMES])


def _renamed(name: str, prefixes: Iterable[tuple[str, str]]) -> str:
    return next((new + name.removeprefix(old) for old, new in prefixes if name.startswith(old)), name)


def model_of(weights: Tensors) -> Model:
    return "pi05" if any(name.startswith(EXPERT) and ".dense." in name for name in weights) else "pi0"


def shape_of(weights: Tensors, name: str) -> torch.Size:
    if name not in weights:
        raise _incomplete([name])
    return weights[name].shape


def empty_model(weights: Tensors, horizon: int) -> Any:
    """The model that `weights` fit exactly, with its parameters on the meta device."""
    import transformers

    transformers.logging.set_verbosity_error()
    family = model_of(weights).upper()
    try:
        config = getattr(transformers, f"{family}Config")(chunk_size=horizon, **_sizes(weights))
        with torch.device("meta"):
            model = getattr(transformers, f"{family}ForConditionalGeneration")(config)
    except (ValueError, IndexError, ZeroDivisionError) as error:
        raise UsageError(f"the weights have shapes that no {family} has: {error}") from error
    model.model.dit.embed_tokens = None  # The expert reads no tokens.
    expected = dict(model.named_parameters())
    if missing := sorted(expected.keys() - weights.keys()):
        raise _incomplete(missing)
    for name, tensor in weights.items():
        if name not in expected:
            raise UsageError(f"the checkpoint holds {openpi_name(name)}, which this model would ignore")
        if tensor.shape != expected[name].shape or not tensor.is_floating_point():
            wanted = f"floats {list(expected[name].shape)}"
            raise UsageError(
                f"the weight {openpi_name(name)} is {tensor.dtype} {list(tensor.shape)}, not {wanted}"
            )
    return model


def _sizes(weights: Tensors) -> dict[str, Any]:
    def depth(part: str, width: int) -> int:
        layers = {
            found[1] for name in weights if name.startswith(part) and (found := re.search(r"\.(\d+)\.", name))
        }
        return PUBLISHED_DEPTHS.get((part, width), len(layers))

    def gemma(part: str) -> dict[str, Any]:
        head_size, width = shape_of(weights, f"{part}layers.0.self_attn.k_proj.weight")
        return {
            "model_type": "gemma",
            "hidden_size": width,
            "intermediate_size": shape_of(weights, f"{part}layers.0.mlp.up_proj.weight")[0],
            "num_hidden_layers": depth(LANGUAGE, text_width),
            "num_attention_heads": shape_of(weights, f"{part}layers.0.self_attn.q_proj.weight")[0]
            // head_size,
            "num_key_value_heads": 1,
            "head_dim": head_size,
            "vocab_size": vocabulary,
        }

    vocabulary, text_width = shape_of(weights, EMBEDDING)
    width, _, patch, _ = shape_of(weights, f"{VISION}embeddings.patch_embedding.weight")
    vision = {
        "model_type": "siglip_vision_model",
        "hidden_size": width,
        "intermediate_size": shape_of(weights, f"{VISION}encoder.layers.0.mlp.fc1.weight")[0],
        "num_hidden_layers": depth(VISION, width),
        "num_attention_heads": VISION_HEADS,
        "patch_size": patch,
        "image_size": patch
        * round(shape_of(weights, f"{VISION}embeddings.position_embedding.weight")[0] ** 0.5),
        "vision_use_head": False,
    }
    vlm = {"text_config": gemma(LANGUAGE), "vision_config": vision, "projection_dim": text_width}
    return {"vlm_config": {"model_type": "paligemma", **vlm}, "dit_config": gemma(EXPERT)}


def _incomplete(missing: list[str]) -> UsageError:
    more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
    return UsageError(
        f"the checkpoint lacks the weight {openpi_name(missing[0])}{more}; give pi05: a whole one"
    )


def sampled_digest(weights: Mapping[str, torch.Tensor], *others: str) -> str:
    """Of a spread of values from every tensor: training moves them all, and 3 billion take long to hash."""
    digest = hashlib.sha256(repr(others).encode())
    for name in sorted(weights):
        values = weights[name].detach().flatten()
        digest.update(values[:: len(values) // SAMPLED + 1].float().cpu().numpy().tobytes())
    return digest.hexdigest()[:12]
