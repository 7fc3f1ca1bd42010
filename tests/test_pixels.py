import tracemalloc

import numpy as np
import pytest
import torch
import transformers
from commands import ctxrl, ctxrl_json, read_episodes, refusal

from ctxrl.backends.policies import load_policy
from ctxrl.backends.vision import ImageEncoder
from ctxrl.core.nets.tensors import load_tensors
from ctxrl.core.nets.vision import is_proprioception
from ctxrl.core.settings import VisionSettings
from ctxrl.pipeline.commands import TrainDiscOptions

PIXELS = ("--task", "toy/plain", "--obs", "pixels", "--image-size", 32)
TINY = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], layer_type="basic")


def save_encoder(folder, config):
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"image_mean": [0, 0, 0], "image_std": [1, 1, 1]}')
    return str(folder)


def spot(column):
    frame = np.zeros((64, 64, 3), np.uint8)
    frame[8:24, column : column + 16] = 255
    return frame


@pytest.mark.parametrize("name", [VisionSettings().image_encoder, "vit"])
def test_features_say_where_things_are_and_a_frame_is_encoded_once(name, tmp_path):
    if name == "vit":
        config = transformers.Dinov2Config(
            hidden_size=24, num_hidden_layers=1, num_attention_heads=2, patch_size=14
        )
        name = save_encoder(tmp_path, config)
    encoder, passes = ImageEncoder(name, torch.device("cpu")), []
    encoder._model.register_forward_hook(lambda *arguments: passes.append(1))
    left, right, again = encoder(np.array([spot(8), spot(40), spot(8)])).astype(float)
    np.testing.assert_array_equal(encoder(spot(8)[None])[0], again)
    assert len(passes) == 2
    change = np.abs(left - right).reshape(-1, 2, 2).mean(axis=0)
    assert change[0].min() > change[1].max()  # Both spots are in the upper cells.


def test_the_policy_critics_and_discriminator_all_learn_from_frames(tmp_path):
    encoder = ("--image-encoder", save_encoder(tmp_path / "encoder", TINY))
    ctxrl_json("collect", *PIXELS, "--policy", "toy:0", "--episodes", 20, "--out", "shown")
    ctxrl_json("collect", *PIXELS, "--policy", "toy:1", "--out", "failed")
    ctxrl_json("pretrain", "shown", *encoder, "--updates", 200, "--out", "base")
    assert ctxrl_json("train-disc", "shown", "failed", *encoder, "--out", "disc")["heldout_auc"] > 0.9
    quick = ("--algo", "dsrl-na", "--steps", 1, "--updates-per-decision", 0.1)
    ctxrl_json("finetune", "disc", "--policy", "base", *quick, "--out", "tuned")

    for path in ("disc/discriminator.safetensors", "tuned/policy/tuned/steering.safetensors"):
        obs_encoder = load_tensors(tmp_path / path)[1]["situation"]
        assert (list(obs_encoder["sizes"]), obs_encoder["encoder"]) == (
            ["robot_clock", "top_image"],
            encoder[1],
        )
    assert load_policy("tuned", [], "cpu").obs_keys == ["robot_clock", "top_image"]
    evaluation = ctxrl_json("eval", "tuned", "--episodes", 10)
    assert evaluation["success_rate"] > 0.5
    assert read_episodes(evaluation["path"])[0]["obs/top_image"].shape[1:] == (32, 32, 3)

    ctxrl_json("pretrain", "shown", "--image-encoder", "none", "--updates", 1, "--out", "blind")
    assert list(load_policy("blind", [], "cpu").obs_keys) == ["position", "robot_clock"]
    assert "cannot load the image encoder" in refusal("train-disc", "shown", "--image-encoder", tmp_path)


def test_train_disc_holds_one_episodes_frames_at_a_time(tmp_path):
    frames = (
        ctxrl_json("collect", *PIXELS[:-1], 256, "--policy", "toy:0.24", "--episodes", 60, "--out", "store")[
            "steps"
        ]
        / 4
    )
    encoder = save_encoder(tmp_path / "encoder", TINY)
    options = TrainDiscOptions(stores=["store"], image_encoder=encoder, updates=1)
    options.run()  # Imports are not the subject.
    tracemalloc.start()
    options.run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < frames * 256 * 256 * 3 / 8


@pytest.mark.parametrize("sees", [True, False])
def test_auto_clones_again_whether_or_not_its_base_reads_the_learners_frames(tmp_path, sees):
    encoder = ("--image-encoder", save_encoder(tmp_path / "encoder", TINY))
    ctxrl_json("collect", *PIXELS, "--policy", "toy:0", "--out", "shown")
    ctxrl_json(
        "pretrain",
        "shown",
        *(encoder if sees else ("--image-encoder", "none")),
        "--updates",
        100,
        "--out",
        "base",
    )
    quick = ("--steps", 250, "--clone-updates", 2, "--updates-per-decision", 0.1)
    assert ctxrl_json("finetune", "base", *PIXELS, *encoder, *quick)["cloned_episodes"] >= 5


def test_what_the_robot_senses_is_declared_and_nothing_is_dropped_in_silence(tmp_path):
    ctxrl_json("collect", *PIXELS, "--policy", "toy:0", "--episodes", 2, "--out", "shown")
    pretrain = (
        "pretrain",
        "shown",
        "--image-encoder",
        save_encoder(tmp_path / "encoder", TINY),
        "--updates",
        1,
    )
    assert "and not position; --proprioception" in ctxrl(*pretrain).stderr
    declared = ctxrl_json(*pretrain, "--proprioception", "position")["path"]
    assert load_policy(declared, [], "cpu").obs_keys == ["position", "top_image"]
    assert "the nearest is 'position'" in refusal(*pretrain, "--proprioception", "positon")
    assert is_proprioception("agent_pos")


def test_by_default_a_policy_learns_to_see_and_reads_nothing_but_cameras_and_itself():
    ctxrl_json("collect", *PIXELS, "--policy", "toy:0", "--episodes", 20, "--out", "shown")
    ctxrl_json("pretrain", "shown", "--updates", 200, "--proprioception", "none", "--out", "base")
    policy = load_policy("base", [], "cpu")
    assert (policy.obs_keys, policy.interface.image_encoder) == (["top_image"], "thumbnail")
    assert ctxrl_json("eval", "base", "--episodes", 10)["success_rate"] > 0.5
    quick = ("--steps", 60, "--image-encoder", "thumbnail", "--updates-per-decision", 0.1)
    assert ctxrl_json("finetune", "base", "--algo", "dsrl", *quick)["curve"][-1]["sac_updates"]
