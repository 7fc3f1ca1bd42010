"""A policy in the user's own code."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import assert_same_episodes, ctxrl_json, read_episodes, refusal

import ctxrl
from ctxrl.backends.policies.python.loading import open_policy
from ctxrl.core.methods.cloning.training import Examples

TOY = ("--task", "toy/plain")
AIMING = """
import numpy as np
from pathlib import Path
Path("ran").touch()

class Aim:
    def infer(self, obs):
        print("chatter")
        return {"actions": [np.clip([1, 0] - obs["robot_position"], -1, 1) + np.random.normal(0, 0.1, 2)] * 4}
"""
COUNTING = """
class Count:
    def reset(self):
        self.calls = 0

    def infer(self, obs):
        self.calls += 1
        return {"actions": [[0, self.calls / 100]] * 4}
"""
LEARNING = """
import torch

class Linear(torch.nn.Linear):
    horizon, noise_shape, obs_keys, cloning_rate = 4, (4, 2), ["robot_position"], 0.05

    def __init__(self):
        super().__init__(2, 2)

    def infer(self, obs, noise):
        return {"actions": self(torch.tensor(obs["robot_position"]).float()) + 0.05 * torch.tensor(noise)}

    def cloning_loss(self, obs, actions):
        guess = self(torch.tensor(obs["robot_position"]).float())
        return (guess - torch.tensor(actions[:, 0])).square().mean()
"""


def written(text, name, file="policy.py"):
    Path(file).write_text(text)
    return f"python:{file}:{name}"


def played(spec, *options):
    return read_episodes(ctxrl_json("collect", *TOY, "--policy", spec, "--episodes", 4, *options)["path"])


def test_a_file_or_a_module_gives_the_same_episodes_under_any_number_of_workers():
    alone = played(written(AIMING, "Aim"), "--workers", 1)
    assert {episode["outcome"] for episode in alone} == {"success"}
    assert_same_episodes(alone, played("python:policy:Aim", "--workers", 3))


def test_it_runs_under_an_interpreter_that_has_only_numpy():
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    (packages,) = Path("bare").glob("lib/*/site-packages")
    for folder in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / folder.name).symlink_to(folder)
    text = f"import importlib.util\nassert not importlib.util.find_spec('ctxrl')\n{AIMING}"
    assert played(written(text, "Aim") + "?python=bare/bin/python")[0]["outcome"] == "success"


def test_each_episode_has_its_own_memory_under_several_workers_and_under_a_residual():
    spec = written(COUNTING, "Count")
    for episode in played(spec, "--workers", 3):
        np.testing.assert_allclose(episode["actions"][::4, 1], np.arange(1, 11) / 100)
    options = ("--algo", "residual", "--steps", 240, "--opening-episodes", 2, "--updates-per-decision", 0.1)
    tuned = ctxrl_json("finetune", *TOY, "--policy", spec, "--workers", 3, *options)
    for episode in read_episodes(tuned["path"])[2:]:
        np.testing.assert_allclose(episode["decisions/base_action"][:, 1], np.arange(1, 11) / 100)
    assert "has memory" in refusal("serve", spec, "--port", 0)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return {'actions': [0, 0]}", "shape [steps, size], not [2]"),
        ("return {'actions': [[0, 0, 0]]}", "actions of size 3, but toy/plain takes 2"),
        ("return [[0, 0]]", 'must return {"actions"'),
        (
            "return obs['top_image']",
            "(line 3); the observation holds robot_clock, robot_position and prompt; for",
        ),
        ("return 1 / 0", "ZeroDivisionError: division by zero (line 3)"),
        ("import os; os._exit(7)", "ended with status 7"),
        ("return (", "SyntaxError"),
    ],
)
def test_a_mistake_is_named_with_its_file_before_anything_is_written(body, message):
    spec = written(f"class Bad:\n    def infer(self, obs):\n        {body}\n", "Bad")
    line = refusal("collect", *TOY, "--policy", spec, "--out", "run")
    assert "policy.py" in line and message in line and not Path("run").exists()


def test_an_artifact_runs_no_code_that_is_changed_or_was_never_named(monkeypatch):
    spec = written(AIMING, "Aim")
    ctxrl_json("collect", *TOY, "--policy", spec, "--episodes", 2, "--out", "store")
    ctxrl_json("finetune", "store", "--steps", 1, "--out", "tuned")

    def refused(reason):
        Path("ran").unlink()
        assert all(reason in refusal(*command) for command in (("eval", "tuned"), ("finetune", "store")))
        assert not Path("ran").exists()
        assert ctxrl_json("eval", "tuned", "--policy", spec, "--episodes", 1)["successes"]

    monkeypatch.setenv("XDG_STATE_HOME", os.fspath(Path("someone-else").absolute()))
    refused("runs code that you have not named")
    written(AIMING + "# edited\n", "Aim")
    refused("has changed since")


def test_with_a_cloning_loss_it_learns_and_its_weights_are_saved():
    spec = written(LEARNING, "Linear")
    ctxrl_json("collect", *TOY, "--policy", "toy:0", "--episodes", 5, "--out", "shown")
    assert ctxrl_json("eval", spec, *TOY, "--episodes", 5)["successes"] == 0
    tuned = ctxrl_json("finetune", "shown", "--policy", spec, "--steps", 400, "--clone-updates", 100)
    assert ctxrl_json("eval", tuned["path"], "--episodes", 5)["successes"] == 5


def test_cloning_shows_a_policy_the_earlier_steps_that_it_asks_for():
    policy = open_policy(written(LEARNING + "    history = 2\n", "Linear"), "cpu", named=True)
    policy.meet(["robot_position"])
    store = ctxrl.open_store(ctxrl.collect(task="toy/plain", policy="toy:0", episodes=2, workers=1))
    first, second = (episode.obs["robot_position"] for episode in (store[0], store[1]))
    rows = np.array([3, len(first) + 1])
    obs = Examples([store[0], store[1]], policy).batch(rows, np.random.default_rng(0)).obs
    np.testing.assert_array_equal(obs["robot_position/-1"], [first[2], second[0]])
    np.testing.assert_array_equal(obs["robot_position/-2"], [first[1], second[0]])


def test_an_object_is_passed_from_python_and_later_stages_keep_it():
    class Seeing:
        def __init__(self, push):
            self.push = push

        def infer_batch(self, obs):
            assert obs["top_image"].shape[1:] == (16, 16, 3)
            return {"actions": np.tile([self.push, 0], (len(obs["prompt"]), 4, 1))}

        infer = None

    options = {"task": "toy/plain", "obs": "pixels", "image_size": 16, "episodes": 1, "workers": 1}
    store = ctxrl.collect(policy=Seeing(0.5), **options)
    ctxrl.collect(policy=Seeing(-0.5), **options)
    tuned = ctxrl.finetune(store, steps=1, image_encoder="thumbnail", workers=1)
    assert read_episodes(tuned)[0]["actions"][0].tolist() == [0.5, 0]
    assert "pass it again" in refusal("eval", tuned.path)
