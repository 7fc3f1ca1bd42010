"""No input is ignored, and the machine is read for what it is."""

import os
import socket
from pathlib import Path

import pytest
from commands import ctxrl, ctxrl_json, read_episodes, refusal

TOY = ("--task", "toy/plain", "--policy", "toy:0")
LIFT = ("collect", "--task", "robosuite/Lift", "--policy", "scripted", "--episodes", 1)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (
            ("finetune", *TOY, "--algo", "dsrl", "--ppo-rate", 0.1),
            "--ppo-rate has no effect with --algo dsrl",
        ),
        (("finetune", *TOY, "--reward", "outcome", "--svm-clip", 1), "--svm-clip has no effect"),
        (("finetune", *TOY, "--algo", "residual", "--no-reclone"), "--reclone has no effect"),
        (("collect", *TOY, "--seed", 1, "--seed", 2), "--seed is given twice"),
        (("collect", *TOY, "--image-size", 64), "--image-size has no effect"),
        (("search-prompts", *TOY, "--vlm-tokens", 9), "--vlm-tokens has no effect"),
    ],
)
def test_an_option_that_would_do_nothing_is_named(command, message):
    assert message in refusal(*command)


def test_a_file_is_not_written_under_another_kinds_name(toy_base):
    assert "must end in .html" in refusal("report", toy_base, "--out", "t.csv")
    assert "ends in .hdf5" in refusal("store", "export", toy_base.parent / "store", "--out", "t.csv")
    assert not Path("t.csv").exists()


def test_serving_other_machines_without_a_key_must_be_asked_for(monkeypatch):
    monkeypatch.delenv("OPENPI_API_KEY", raising=False)
    assert "give --public" in refusal("serve", "toy:0", "--host", "0.0.0.0", "--port", 0)


def test_a_cached_model_loads_without_a_word_to_the_hub(toy_base):
    with socket.create_server(("127.0.0.1", 0)) as hub:  # It never answers.
        environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}"}
        ctxrl_json("eval", toy_base, "--prompt", "words that are new", "--episodes", 1, env=environment)
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()


def test_an_egl_device_need_not_share_its_number_with_a_cuda_one():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "3", "MUJOCO_EGL_DEVICE_ID": "0"}
    pixels = ("--obs", "pixels", "--image-size", 16)
    assert "obs/agentview_image" in read_episodes(ctxrl_json(*LIFT, *pixels, env=environment)["path"])[0]
    done = ctxrl(*LIFT, *pixels, env=environment | {"MUJOCO_EGL_DEVICE_ID": "99"})
    assert done.returncode == 2 and "MUJOCO_EGL_DEVICE_ID is 99" in done.stderr
    assert "apt-get" not in done.stderr
