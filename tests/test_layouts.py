import contextlib
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from commands import ctxrl_json
from scipy.spatial.transform import Rotation

from ctxrl.backends.tasks import make_env, resolve_tasks
from ctxrl.core.episode import Episode, Plan, Summary
from ctxrl.core.methods.auto.examples import MovedExamples, can_move
from ctxrl.core.methods.auto.subtasks import IN_HAND, Subtasks
from ctxrl.core.methods.cloning.training import Examples, briskness
from ctxrl.core.object_poses import FINGERS, HAND, OBJECTS, TABLE, WRIST, object_poses
from ctxrl.core.protocols import Task, View

BOWLS = "libero_90/17"
TASK = Task("made/up", "put it there", "", 100, 0, 7, "delta", (), hand_speeds=(0.01,) * 3 + (0.1,) * 3)
POLICY = SimpleNamespace(
    view=View(), obs_keys=[HAND, WRIST, FINGERS, OBJECTS], horizon=8, action_convention=None, instructions=()
)
DRAWER, BOWL, PLATE = range(3)


def made_up(destination=0.3, plate=0.3, stride=1):
    """A bowl is carried along x from step 10 to 30, and a drawer is pulled from step 50 to 60."""
    steps = np.arange(0, 70, stride)
    poses = np.zeros((len(steps), 8, 13), np.float32)
    poses[:, :3, 9] = 1
    poses[:, DRAWER, 1] = 0.5
    poses[:, DRAWER, 10] = np.interp(steps, [50, 60], [0, -0.15]) ** 2 / 0.15
    poses[:, BOWL, 0] = np.interp(steps, [10, 30], [0, destination])
    poses[:, PLATE, 0] = plate
    hand = poses[:, BOWL, :3] + [0, 0, 0.05]
    poses[:, :3, 3:6] = poses[:, :3, :3] - hand[:, None]
    obs = {HAND: hand, WRIST: np.tile([0.0, 0, 0, 1], (len(steps), 1)), OBJECTS: poses.reshape(-1, 104)}
    obs[FINGERS] = np.tile([0.04, -0.04], (len(steps), 1))
    summary = Summary.of(Plan(TASK, 0, 0, TASK.instruction), "", "success", 70)
    return Episode(summary, np.empty(0), np.zeros((70, 7)), np.empty((70, 0)), steps, obs)


def moved(step, seen=()):
    examples = MovedExamples([made_up()], POLICY, [TASK], seen)
    return examples.batch(np.full(4000, step), np.random.default_rng(0))


def test_errands_are_read_from_how_things_moved():
    # The bowl has gone 2 cm at step 12, and the drawer a tenth of its way at step 54.
    subtasks = Subtasks.of(made_up())
    assert subtasks.goal.tolist() == [BOWL] * 12 + [PLATE] * 18 + [DRAWER] * 40
    assert subtasks.steps_left[[0, 11, 12, 30, 53, 60]].tolist() == [12, 1, 18, 24, 1, 10]
    assert subtasks.rides_on[:, BOWL].tolist() == [BOWL] * 12 + [IN_HAND] * 18 + [PLATE] * 40
    assert Subtasks.of(made_up(stride=5)).steps_left[:4].tolist() == [15, 10, 5, 15]
    assert Subtasks.of(made_up(destination=0.15, plate=0.4)).goal[20] == TABLE


@pytest.mark.parametrize("step", [0, 11, 20, 40])
def test_a_moved_observation_is_consistent_and_its_actions_lead_back(step):
    episode, batch = made_up(), moved(step)
    poses, goal = object_poses(batch.obs), Subtasks.of(episode).goal[step]
    np.testing.assert_allclose(poses[:, :3, 3:6], poses[:, :3, :3] - batch.obs[HAND][:, None], atol=1e-6)
    assert not poses[:, 3:].any()
    # While the bowl is carried, it is the bowl that has to arrive.
    gap = poses[:, goal, 3:6] - (step == 20) * poses[:, BOWL, 3:6]
    before = object_poses(episode.obs)[step]
    closer = gap - (before[goal, 3:6] - (step == 20) * before[BOWL, 3:6])
    # Eight steps of 1 cm, or of 0.1 radians, make up 80%.
    np.testing.assert_allclose(batch.actions[:, 0, :3], np.clip(10 * closer, -1, 1), atol=1e-5)
    twist = Rotation.from_quat(batch.obs[WRIST]).as_rotvec()
    np.testing.assert_allclose(batch.actions[:, 7, 3:6], -twist, atol=1e-5)
    assert closer.std(axis=0).min() > 0.005 and twist.std() > 0.02


def test_the_hand_is_not_drawn_back_while_it_works_a_drawer():
    assert np.flatnonzero(Subtasks.of(made_up()).working).tolist() == list(range(54, 70))
    assert moved(53).actions.any() and not moved(54).actions.any()


def test_layouts_spread_as_the_episodes_did_and_a_thing_stays_on_its_support():
    poses = object_poses(moved(40, [made_up(plate=0.2), made_up(plate=0.2)]).obs)
    assert poses[:, PLATE, 0].mean() == pytest.approx(0.25, abs=0.003)  # A repeated layout counts once.
    np.testing.assert_allclose(poses[:, PLATE, :3].std(axis=0), [0.06, 0.0144, 0], rtol=0.05)
    np.testing.assert_allclose(poses[:, BOWL, :3], poses[:, PLATE, :3], atol=1e-6)


def test_only_a_state_that_says_where_things_are_is_moved():
    assert can_move(POLICY, [TASK])
    assert not can_move(POLICY, [TASK, replace(TASK, hand_speeds=())])
    assert not can_move(SimpleNamespace(view=View("pixels"), obs_keys=POLICY.obs_keys), [TASK])


def test_liberos_hand_moves_as_its_task_says():
    (task,) = resolve_tasks([BOWLS])
    with contextlib.closing(make_env(task, View())) as env:
        for axis, speed in enumerate(task.hand_speeds):
            first = env.reset(0, None)
            for _ in range(10):
                last, _ = env.step(0.3 * np.eye(7)[axis], True)
            turn = Rotation.from_quat(last[WRIST]) * Rotation.from_quat(first[WRIST]).inv()
            gone = np.concatenate([last[HAND] - first[HAND], turn.as_rotvec()])
            assert gone[axis] == pytest.approx(3 * speed, rel=0.25)


def test_one_success_teaches_layouts_that_it_was_not_played_on():
    ctxrl_json("collect", "--task", BOWLS, "--policy", "scripted", "--episodes", 1, "--out", "one")
    ctxrl_json("pretrain", "one", "--updates", 200, "--clone-batch", 64, "--out", "base")
    successes = []
    for option in ("--move-layouts", "--no-move-layouts"):
        cloned = ctxrl_json("finetune", "one", "--policy", "base", "--steps", 0, "--clone-batch", 128, option)
        successes.append(ctxrl_json("eval", cloned["path"], "--episodes", 10)["successes"])
    assert successes[0] >= successes[1] + 3


def test_a_thing_that_begins_on_another_is_moved_with_it():
    task = replace(TASK, start_supports=((BOWL, DRAWER),))
    examples = MovedExamples([made_up()], POLICY, [task], ())
    poses = object_poses(examples.batch(np.zeros(4000, int), np.random.default_rng(0)).obs)
    assert poses[:, DRAWER, 0].std() == pytest.approx(0.0144, rel=0.05)
    assert (poses[:, BOWL, 0] - poses[:, DRAWER, 0]).std() == pytest.approx(0.0036, rel=0.05)


def test_liberos_supports_are_those_that_its_things_rest_on():
    (task,) = resolve_tasks(["libero_spatial/3"])  # One bowl is on the cookie box, and one on the cabinet.
    with contextlib.closing(make_env(task, View())) as env:
        places = object_poses(env.reset(0, 0))[:, :3]
    stacked = [(obj, support) for obj, support in task.start_supports if support != TABLE]
    assert len(stacked) == 2
    for obj, support in stacked:
        assert np.linalg.norm(places[obj, :2] - places[support, :2]) < 0.06
        assert places[obj, 2] > places[support, 2]


def test_a_thing_that_was_only_bumped_is_no_errand():
    episode = made_up()
    object_poses(episode.obs)[5:, PLATE, 1] = 0.07
    assert Subtasks.of(episode, [(BOWL, PLATE)]).goal[:30].tolist() == [BOWL] * 12 + [PLATE] * 18


def test_a_task_with_few_successes_gets_its_share_of_a_batch():
    rare = made_up()
    rare.summary = replace(rare.summary, task="made/rare", original_prompt="rare")
    batch = Examples([*[made_up()] * 9, rare], POLICY, "original").sample(4000, np.random.default_rng(0))
    assert batch.prompts.count("rare") == pytest.approx(2000, rel=0.05)


def test_a_success_that_took_twice_as_long_is_left_out():
    quick, slow = made_up(), made_up()
    slow.summary, slow.actions = replace(slow.summary, steps=140), slow.actions + 1
    assert briskness([quick] * 3 + [slow]).tolist() == [1, 1, 1, 1 / 64]
    assert (
        not Examples([quick] * 3 + [slow], POLICY, "original")
        .sample(500, np.random.default_rng(0))
        .actions.any()
    )
    assert (
        Examples([quick] * 3 + [slow], POLICY, "prompts").sample(500, np.random.default_rng(0)).actions.any()
    )
