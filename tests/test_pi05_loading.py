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

from ctxrl.backends.policies import canonical_spec, load_policy, load_saved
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

    (folder / "model.safetensors").unlink()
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


def test_a_stray_file_of_weights_is_passed_over_and_two_whole_sets_are_refused(folder):
    identity, weights = load(folder).identity, tiny.openpi_weights()
    other = {name: tensor + 1 for name, tensor in weights.items()}
    safetensors.torch.save_file(other, folder / "model_old.safetensors")
    assert load(folder).identity == identity
    safetensors.torch.save_file(other, folder / "model-00001-of-00001.safetensors")
    refused("both model-00001-of-00001.safetensors and model.safetensors", folder)


def test_an_adapter_is_not_ignored(folder):
    safetensors.torch.save_file({"lora_A": torch.ones(2)}, folder / "adapter_model.safetensors")
    refused("is not a LoRA adapter", folder)


def test_statistics_are_the_processors_own_or_else_must_be_chosen(folder):
    doubled = {
        group: {name: 2 * values for name, values in found.items()}
        for group, found in tiny.STATISTICS.items()
    }
    mine = tiny.write(folder.parent / "mine", "lerobot")
    recipe = load(mine).recipe
    for checkpoint in (mine, folder):
        tiny.write_json(checkpoint / "assets/other/norm_stats.json", {"norm_stats": doubled})
    assert load(mine).recipe == recipe
    refused("statistics in both .* choose a file with stats=", folder)


def test_a_preset_does_not_skip_the_guards(tmp_path):
    config = tiny.write(tmp_path / "mine", "lerobot") / "config.json"
    tiny.write_json(config, json.loads(config.read_text()) | {"use_relative_actions": True})
    refused("sets use_relative_actions", config.parent, "preset=lerobot_pi05_libero")


def test_a_processor_step_that_is_not_followed_is_named(tmp_path):
    processor = tiny.write(tmp_path / "mine", "lerobot") / "policy_preprocessor.json"
    steps = json.loads(processor.read_text())["steps"]
    tiny.write_json(processor, {"steps": [*steps, {"registry_name": "image_crop_resize_processor"}]})
    refused("has the step image_crop_resize_processor", processor.parent)


def test_cameras_that_the_processor_crosses_are_crossed(tmp_path):
    processor = tiny.write(tmp_path / "mine", "lerobot") / "policy_preprocessor.json"
    obs = tiny.observations(1)
    scene, wrist = "agentview_image", "robot0_eye_in_hand_image"
    crossed = obs | {scene: obs[wrist], wrist: obs[scene]}

    def actions(seen):
        return load(processor.parent).act(seen, ["go"], tiny.rngs(1))["actions"]

    straight, expected = actions(obs), actions(crossed)
    first, second = (f"observation.images.{name}" for name in ("image", "image2"))
    step = {
        "registry_name": "rename_observations_processor",
        "config": {"rename_map": {first: second, second: first}},
    }
    tiny.write_json(processor, {"steps": [step, *json.loads(processor.read_text())["steps"]]})
    assert np.array_equal(actions(obs), expected) and not np.allclose(straight, expected)


@pytest.mark.parametrize(
    ("name", "family", "expected"),
    [
        ("pi05_libero_base", "pi05", ("task", 10, False)),
        ("pi0_libero", "pi0", ("task", 50, True)),
        ("pi05_libero_finetuned_v044", "pi05", ("padded_state", 50, False)),
    ],
)
def test_lerobots_published_checkpoints_run_as_they_were_trained(tmp_path, name, family, expected):
    recipe = load(tiny.write(tmp_path / name, "lerobot", family)).recipe
    assert (recipe.prompt, recipe.horizon, recipe.relative) == expected


def test_a_hub_name_is_recorded_with_its_commit_and_loads_at_that_commit(folder):
    repository = folder.parent / "hub/models--org--pi05_libero"
    (repository / "refs").mkdir(parents=True)

    def publish(commit):
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs/main").write_text(commit)

    publish("a" * 40)
    first = load("org/pi05_libero")
    first.save(folder.parent / "saved")
    assert canonical_spec("pi05:org/pi05_libero") == f"pi05:org/pi05_libero@{'a' * 40}"
    moved_on = {name: tensor + 1 for name, tensor in tiny.openpi_weights().items()}
    safetensors.torch.save_file(moved_on, folder / "model.safetensors")
    publish("b" * 40)
    assert load("org/pi05_libero").identity != first.identity
    assert load_saved(folder.parent / "saved", "cpu").identity == first.identity
