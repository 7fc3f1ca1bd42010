import pickle
import subprocess
import sys
from contextlib import closing
from itertools import groupby, islice

import numpy as np
import pytest

from ctxrl.backends.sims.libero.scripted import Scripted, refusal
from ctxrl.backends.tasks import make_env, resolve_tasks
from ctxrl.core.protocols import View

CAPTIONS = {
    "libero_90/33": ["push the door shut"],
    "libero_90/35": ["pull the door open"],
    "libero_10/9": ["pick up the white yellow mug", "put it in the microwave", "push the door shut"],
    "libero_goal/5": ["slide the plate across the table"],
    "libero_goal/0": ["pull the middle drawer out"],
    "libero_90/28": ["slide the top drawer in"],
    "libero_90/23": ["slide the bottom drawer in", "pull the top drawer out"],
    "libero_goal/7": ["twist the knob on"],
    "libero_90/39": ["twist the knob off"],
    "libero_90/34": ["pick up the white yellow mug", "put it on the table"],
    "libero_90/24": ["pick up the akita black bowl", "put it in the bottom drawer"],
    "libero_object/7": ["pick up the milk", "put it in the basket"],
}


def demonstrate(env, rng_seed):
    env.reset(0, None)
    actions, captions = [], []
    for action, caption in islice(
        Scripted().demonstrate(env, np.random.default_rng(rng_seed)), env.task.max_steps
    ):
        actions.append(action)
        captions.append(caption)
        if env.step(action, observe=False)[1]:
            return np.array(actions), captions
    pytest.fail(f"no success in {env.task.max_steps} steps")


@pytest.fixture(scope="module")
def door():
    with closing(make_env(*resolve_tasks(["libero_90/33"]), View())) as env:
        yield env


@pytest.mark.parametrize("spec", CAPTIONS)
def test_it_succeeds_and_narrates_each_sub_step(spec):
    (task,) = resolve_tasks([spec])
    assert refusal(task) is None
    with closing(make_env(task, View())) as env:
        actions, captions = demonstrate(env, 0)
    assert [caption for caption, _ in groupby(captions)] == CAPTIONS[spec]
    assert task.instruction not in captions
    assert np.abs(actions).max() <= 1


def test_actions_depend_on_the_generator_alone(door):
    first, again, other = (demonstrate(door, seed)[0] for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert np.abs(first[:16] - other[:16]).mean() > 0.03


def test_a_demonstration_replays_exactly_from_its_actions(door):
    actions, _ = demonstrate(door, 0)
    end = door.state()
    door.reset(0, None)
    for action in actions:
        door.step(action, observe=False)
    assert np.array_equal(door.state(), end)


def test_it_holds_still_after_success(door):
    door.reset(0, None)
    for action, _ in islice(Scripted().demonstrate(door, np.random.default_rng(0)), 200):
        _, success = door.step(action, observe=False)
    assert success


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("libero_90/19", "grasp the moka pot"),
        ("libero_goal/9", "on the wine rack"),
        ("libero_90/6", "open the bottom drawer"),
        ("libero_90/32", "fit the ketchup"),
        ("libero_goal/3", "starts shut"),
    ],
)
def test_a_refusal_names_its_cause(spec, cause):
    assert cause in refusal(*resolve_tasks([spec]))


def test_it_unpickles_without_a_simulator():
    code = "import pickle, sys; pickle.load(sys.stdin.buffer); assert 'mujoco' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], input=pickle.dumps(Scripted()), check=True)
