"""Low-rank adapters: merging one that PEFT saved, and the factors that ctxrl trains."""

import math
import re
from pathlib import Path

import torch
from torch import Tensor, nn

from ctxrl.backends.policies.pi05.files import read_map, read_tensors
from ctxrl.backends.policies.pi05.weights import EXPERT, VLM, our_name
from ctxrl.core.episode import derive_seed
from ctxrl.core.errors import UsageError
from ctxrl.core.nets.tensors import Tensors

CONFIG, WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
DOWN, UP = ".lora_down", ".lora_up"  # After a weight's name. It changes by up @ down.
UNSUPPORTED = ("use_dora", "fan_in_fan_out", "lora_bias", "layer_replication", "alora_invocation_tokens")
LEAVING_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # Of PEFT's ways to begin.
PEFT_NAME = re.compile(r"(?:base_model\.model\.)?(.+?)(?:\.lora_([AB]))?\.(weight|bias)")


class Factors(nn.Module):
    """A parametrisation of a frozen weight."""

    def __init__(self, down: Tensor, up: Tensor) -> None:
        super().__init__()
        self.down, self.up = nn.Parameter(down), nn.Parameter(up)

    def forward(self, weight: Tensor) -> Tensor:
        return torch.addmm(weight.float(), self.up, self.down)


def new_factors(weights: Tensors, rank: int) -> Tensors:
    """For every matrix outside the frozen VLM. They begin by changing nothing."""
    factors = {}
    for name, weight in weights.items():
        if weight.ndim == 2 and not name.startswith((VLM, f"{EXPERT}embed_tokens")):
            (outputs, inputs), generator = weight.shape, torch.Generator().manual_seed(derive_seed(name))
            factors[name + DOWN] = torch.randn(rank, inputs, generator=generator) / math.sqrt(inputs)
            factors[name + UP] = torch.zeros(outputs, rank)
    return factors


def is_factor(name: str) -> bool:
    return name.endswith((DOWN, UP))


def in_effect(tensors: Tensors) -> Tensors:
    """Without the pairs of factors that are still as they began."""
    idle = {
        name.removesuffix(UP) for name, tensor in tensors.items() if name.endswith(UP) and not tensor.any()
    }
    return {name: tensor for name, tensor in tensors.items() if name.rpartition(".")[0] not in idle}


def merged(tensors: Tensors) -> Tensors:
    """Plain weights. One that had factors is in float32, since bfloat16 would round much of them away."""
    weights = {name: tensor for name, tensor in tensors.items() if not is_factor(name)}
    for name in (name for name in weights if name + UP in tensors):
        change = tensors[name + UP].detach().float() @ tensors[name + DOWN].detach().float()
        weights[name] = weights[name].float() + change.cpu()
    return weights


def base_of(folder: Path) -> str:
    """The checkpoint that an adapter was trained on."""
    if not (base := read_map(folder / CONFIG).get("base_model_name_or_path")):
        raise UsageError(f"{folder / CONFIG} names no base model; write pi05:BASE?adapter={folder}")
    return base


def with_adapter(weights: Tensors, folder: Path) -> Tensors:
    config, file = (
        read_map(folder / CONFIG),
        next(filter(Path.exists, (folder / name for name in WEIGHTS)), None),
    )
    if not (file and config.get("peft_type") == "LORA"):
        raise UsageError(
            f"{folder} is not a LoRA adapter: it needs {WEIGHTS[0]}, and a {CONFIG} that says so"
        )
    for name in (name for name in UNSUPPORTED if config.get(name)):
        raise UsageError(
            f"{folder / CONFIG} sets {name}, which ctxrl does not apply; merge the adapter first"
        )
    if (method := config.get("init_lora_weights", True)) not in LEAVING_THE_BASE:
        raise UsageError(
            f"{folder / CONFIG} began with {method}, which changes the base too; merge the adapter first"
        )
    added = {}
    for stored, tensor in read_tensors(file).items():
        module, factor, kind = (
            found.groups() if (found := PEFT_NAME.fullmatch(stored)) else (stored, None, "")
        )
        if not (name := our_name(f"{module.removesuffix('.base_layer')}.{kind}") or ""):
            continue
        axes = {"A": slice(1, 2), "B": slice(1), None: slice(None)}[factor]
        if (
            name not in weights
            or tensor.shape[axes] != weights[name].shape[axes]
            or (factor and tensor.ndim != 2)
        ):
            raise UsageError(f"{file} holds {stored}, which fits no weight of the base")
        if factor == "B":
            tensor = tensor.float() * _scale(config, module, rank=tensor.shape[1])
        added[name + {"A": DOWN, "B": UP, None: ""}[factor]] = tensor
    if sum(name.endswith(DOWN) for name in added) != sum(name.endswith(UP) for name in added):
        raise UsageError(f"{file} is incomplete: a lora_A lacks its lora_B, or the reverse")
    return merged(weights | added)


def _scale(config: dict, module: str, rank: int) -> float:
    special = (config.get("alpha_pattern") or {}).items()
    alphas = (alpha for pattern, alpha in special if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return next(alphas, config.get("lora_alpha", 8)) / (math.sqrt(rank) if config.get("use_rslora") else rank)
