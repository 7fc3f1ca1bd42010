"""Adapters that PEFT saved, and one that ctxrl trains."""

import numpy as np
import pytest
import safetensors.torch
import tiny_pi05 as tiny
import torch

from ctxrl.backends.policies import load_policy, load_saved
from ctxrl.core.errors import UsageError
from ctxrl.core.protocols import CloningBatch

QUERY = "paligemma_with_expert.gemma_expert.model.layers.1.self_attn.q_proj"
OBS = tiny.observations(2, side=32)


def load(spec):
    return load_policy(f"pi05:{spec}", [], "cpu")


def actions(policy):
    return policy.plan(OBS, tiny.PROMPTS[:2], tiny.noise(2))


@pytest.mark.parametrize(
    ("config", "scale"), [({}, 3), ({"use_rslora": True}, 6), ({"alpha_pattern": {"q_proj": 2}}, 0.5)]
)
def test_an_adapter_acts_as_its_merged_weights(tmp_path, config, scale):
    base, merged = (tiny.write(tmp_path / name / "pi05_libero") for name in ("base", "merged"))
    generator, weights, adapter = (
        torch.Generator().manual_seed(0),
        tiny.openpi_weights(),
        tmp_path / "adapter",
    )
    down, up = torch.randn(4, 24, generator=generator) / 5, torch.randn(32, 4, generator=generator) / 5
    whole = {"action_out_proj.bias": weights["action_out_proj.bias"] + 1}
    changed = whole | {f"{QUERY}.weight": weights[f"{QUERY}.weight"] + scale * up @ down}
    safetensors.torch.save_file(weights | changed, merged / "model.safetensors")
    config = config | {"peft_type": "LORA", "r": 4, "lora_alpha": 12, "base_model_name_or_path": str(base)}
    tiny.write_json(adapter / "adapter_config.json", config)
    tensors = whole | {f"{QUERY}.lora_A.weight": down, f"{QUERY}.lora_B.weight": up}
    tensors = {f"base_model.model.model.{name}": tensor for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, adapter / "adapter_model.safetensors")
    for spec in (f"{base}?adapter={adapter}", adapter):
        np.testing.assert_allclose(actions(load(spec)), actions(load(merged)), atol=1e-5)
    tiny.write_json(adapter / "adapter_config.json", config | {"use_dora": True})
    with pytest.raises(UsageError, match="sets use_dora"):
        load(adapter)


def test_a_trained_adapter_begins_as_the_base_saves_only_itself_and_trains_on_after_loading(tmp_path):
    policy = load(f"{tiny.write(tmp_path / 'pi05_libero')}?train=lora&rank=2")
    identity, before = policy.identity, actions(policy)
    optimizer = torch.optim.Adam(policy.trainable_parameters(), 0.01)
    assert policy.identity == identity and np.allclose(actions(policy), before, atol=1e-6)
    batch, losses = CloningBatch(OBS, tiny.PROMPTS[:2], np.zeros((2, 10, 7))), []
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(policy.cloning_loss(batch, torch.Generator().manual_seed(0)))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.8 * losses[0]

    policy.save(tmp_path / "saved")
    saved = safetensors.torch.load_file(tmp_path / "saved/changed.safetensors")
    assert all(2 in tensor.shape for name, tensor in saved.items() if "value_head" not in name)
    loaded = load_saved(tmp_path / "saved", "cpu")
    loaded.checkpoint.export(tmp_path / "whole")
    assert loaded.identity == policy.identity != identity
    for same in (
        actions(loaded),
        actions(load(tmp_path / "whole")),
        loaded.trainable_parameters() and actions(loaded),
    ):
        np.testing.assert_allclose(same, actions(policy), atol=1e-5)
