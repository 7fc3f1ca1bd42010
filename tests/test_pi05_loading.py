"""An incomplete or ambiguous checkpoint stops the run, with the cause and the option that supplies it."""

import copy
import json
import os
import shutil

import huggingface_hub.constants
import numpy as np
import pytest
import safetensors.torch
import tiny_pi05 as tiny
import torch

from ctxrl.backends.policies import canonical_spec, load_policy
from ctxrl.core.errors import UsageError

STATISTICS = "assets/physical-intelligence/libero/norm_stats.json"
EXPERT = "paligemma_with_expert.gemma_expert.model"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("OPENPI_DATA_HOME", str(tmp_path / "openpi"))
    return tiny.write(tmp_path / "pi05_libero")


def load(source, options=""):
    return load_policy(f"pi05:{source}?{options}", [], "cpu")


def refused(pattern, source, options=""):
    with pytest.raises(UsageError, match=pattern) as caught:
        load(source, options)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "name",
    [
        f"{EXPERT}.layers.2.input_layernorm.dense.bias",
        f"{EXPERT}.layers.0.self_attn.k_proj.weight",
        "paligemma_with_expert.paligemma.lm_head.weight",
        "time_mlp_in.weight",
    ],
)
def test_a_missing_weight_is_named(folder, name):
    weights = tiny.openpi_weights()
    del weights[name]
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    refused(f"lacks the weight {name}", folder)


def test_weights_that_do_not_fit_are_named(folder):
    path, weights = folder / "model.safetensors", tiny.openpi_weights()
    safetensors.torch.save_file(weights | {f"{EXPERT}.layers.0.mlp.lora_A": torch.ones(2)}, path)
    refused("lora_A, which this model would ignore", folder)
    safetensors.torch.save_file(weights | {"action_out_proj.bias": torch.ones(7)}, path)
    refused(r"action_out_proj.bias is .*\[7\]", folder)
    safetensors.torch.save_file({"llm.embedder.embedding.weight": torch.ones(2)}, path)
    refused("--mode openpi_rlinf_to_openpi_pytorch", folder)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    refused("Git LFS pointer", folder)


def test_a_pickle_with_code_is_not_run(folder):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    torch.save({"weight": Payload()}, folder / "full_weights.pt")
    refused("not unpickled", folder)
    assert not (folder / "ran").exists()


def test_jax_checkpoints_get_their_conversion_command(folder):
    (folder / "model.safetensors").unlink()
    refused("holds no weights", folder)
    (folder / "params").mkdir()
    refused(f"convert_jax_model_to_pytorch.py --checkpoint_dir {folder} ", folder)
    refused("JAX format", "gs://openpi-assets/checkpoints/pi05_libero")


def test_statistics_must_be_whole_and_of_this_robot(folder):
    identity, statistics = load(folder).identity, copy.deepcopy(tiny.STATISTICS)
    (folder / STATISTICS).rename(folder.parent / "elsewhere.json")
    refused("no normalisation statistics; give stats=", folder)
    assert load(folder, f"stats={folder.parent}/elsewhere.json").identity == identity
    statistics["actions"]["q01"] = np.ones(8)
    tiny.write_json(folder / STATISTICS, {"norm_stats": statistics})
    refused("actions.q01 .* not the 7 finite numbers", folder)
    statistics["proprio"] = statistics.pop("state")
    tiny.write_json(folder / STATISTICS, {"norm_stats": statistics})
    refused("lacks the statistic state.q01; give stats=", folder)


def test_scaling_by_hand_and_in_a_constant_dimension(folder):
    bounds = {"q01": [0.0] * 7 + [0.5], "q99": [4.0] * 7 + [0.5]}
    tiny.write_json(folder / STATISTICS, {"norm_stats": tiny.STATISTICS | {"state": bounds}})
    scores = load(folder).recipe.state.normalise(np.array([0, 1, 2, 3, 4, 6, 40, 0.6]))
    assert scores == pytest.approx([-1, -0.5, 0, 0.5, 1, 2, 19, 5], abs=1e-4)


def test_the_tokenizer_is_found_or_asked_for(folder):
    cached = folder.parent / "openpi/big_vision/paligemma_tokenizer.model"
    moved = (folder / "tokenizer.model").rename(folder.parent / "mine.model")
    refused("holds no tokenizer.*tokenizer=FILE", folder)
    refused("not a SentencePiece tokenizer", folder, f"tokenizer={folder}/config.json")
    assert load(folder, f"tokenizer={moved}").checkpoint.prompter.path == moved
    cached.parent.mkdir(parents=True)
    moved.rename(cached)
    assert load(folder).checkpoint.prompter.path == cached


def test_the_format_is_never_guessed(folder):
    unnamed = folder.rename(folder.with_name("step_3000"))
    refused(r"cannot determine the format.*\(prompt, normalisation\); add \?preset=", unnamed)
    refused("nearest is 'pi05_libero'", unnamed, "preset=pi05-libero")
    refused("horizon of 10, but the preset pi05_base has 50", unnamed, "preset=pi05_base")
    refused("weights are those of pi05", unnamed, "preset=pi0_libero&horizon=10")
    refused("replan is 11, past the horizon of 10", unnamed, "preset=pi05_libero&replan=11")
    refused("nearest is 'replan'", unnamed, "replann=3")
    refused("bad policy option steps", unnamed, "steps=0")
    assert load(unnamed, "prompt=state&normalisation=mean_std").horizon == 10


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ({"use_relative_actions": True}, "sets use_relative_actions"),
        ({"input_features": {"observation.images.top": {}}}, "not LIBERO's scene camera"),
    ],
)
def test_lerobot_settings_that_would_go_wrong_are_refused(tmp_path, change, pattern):
    config = tiny.write(tmp_path / "mine", "lerobot") / "config.json"
    tiny.write_json(config, json.loads(config.read_text()) | change)
    refused(pattern, config.parent)


def test_a_prompt_is_refused_if_any_state_would_overflow_it(folder):
    prompt = "q" * 170  # One token each.
    load(folder).check_prompt(prompt)
    policy = load(folder, "prompt=state")
    with pytest.raises(UsageError, match="reads at most 200"):
        policy.check_prompt(prompt)
    with pytest.raises(UsageError, match="reads at most 200"):
        policy.act(tiny.observations(1), [2 * prompt], tiny.rngs(1))


def test_a_hub_id_loads_from_the_hub_s_cache(folder):
    refused("cannot get the checkpoint RLinf/RLinf-Pi05-LIBERO-SFT", "RLinf/RLinf-Pi05-LIBERO-SFT")
    repository = folder.parent / "hub/models--RLinf--RLinf-Pi05-LIBERO-SFT"
    shutil.copytree(folder, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    assert load("RLinf/RLinf-Pi05-LIBERO-SFT").identity == load(folder, "steps=5").identity


def test_a_recorded_spec_works_from_any_directory(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    shutil.copy(folder / STATISTICS, "a&b.json")
    spec = canonical_spec("pi0:pi05_libero?replan=2&stats=a%26b.json&mirror=0")
    assert spec == f"pi05:{folder}?stats={folder.parent}/a%26b.json&replan=2&mirror=False"
    monkeypatch.chdir("/")
    assert canonical_spec(spec) == spec
    assert load_policy(spec, [], "cpu").replan == 2
    assert [canonical_spec(same) for same in ("pi05:org/name", "random")] == ["pi05:org/name", "random"]
