"""Successes drawn on other layouts, in the real simulator."""

import contextlib
import tempfile
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import mujoco
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from ctxrl.backends.policies.dit.network import PRESETS
from ctxrl.backends.policies.dit.policy import DitPolicy, Interface
from ctxrl.backends.sims.panda.meshes import merged
from ctxrl.backends.tasks import demonstrator, make_env, resolve_tasks
from ctxrl.core.episode import Plan
from ctxrl.core.finetune.context import PriorData
from ctxrl.core.methods.auto.drawing import Draw
from ctxrl.core.methods.auto.examples import DrawnExamples
from ctxrl.core.methods.auto.layouts import starts_of
from ctxrl.core.methods.auto.self_imitation import SelfImitation
from ctxrl.core.methods.auto.settings import AutoSettings
from ctxrl.core.methods.auto.subtasks import Subtasks
from ctxrl.core.methods.auto.successes import Successes
from ctxrl.core.nets.vision import THUMBNAILS
from ctxrl.core.object_poses import HAND, POSITION, QUATERNION, WRIST, object_poses
from ctxrl.core.protocols import View
from ctxrl.core.rollout.jobs import Play

(TASK,) = resolve_tasks(["libero_90/9"])  # The bowl goes on the plate, beside a cabinet.
CABINET, BOWL, PLATE = range(3)
VIEW, CAMERA = View("pixels", 128), "agentview_image"


@pytest.fixture(scope="module")
def success():
    with contextlib.closing(make_env(TASK, View())) as env:
        episode = Play(Plan(TASK, 0, 0, TASK.instruction), View(), "", demonstrator([TASK])).run(env, None)
    assert episode.summary.success
    return episode


@pytest.fixture(scope="module")
def env():
    with contextlib.closing(make_env(TASK, VIEW)) as made:
        yield made


def first(episode):
    return {key: values[0].copy() for key, values in episode.obs.items()}


def test_vertices_merge_into_the_most_central_one_of_their_cube():
    vertices = np.array([[0, 0, 0], [0.1, 0, 0], [0.2, 0, 0], [5, 0, 0], [0, 5, 0]], float)
    assert merged(vertices, cell=1).tolist() == [1, 1, 1, 3, 4]


def test_a_draft_looks_like_the_exact_frame_and_changes_nothing(env):
    exact = env.reset(0, None)
    faces = env.world.sim.model._model.mesh_face.copy()
    for key, draft in env.look(draft=True).items():
        shrunk = THUMBNAILS(np.array([draft, exact[key]])).astype(float)
        assert 0 < np.abs(shrunk[0] - shrunk[1]).mean() < 4
    np.testing.assert_array_equal(env.world.sim.model._model.mesh_face, faces)
    np.testing.assert_equal(env.reset(0, None), exact)


def test_a_pose_is_reached_and_seen_but_an_overlap_is_refused(env, success):
    wanted = first(success)
    env.load(success.states[0], wanted)
    before = env.look(draft=True)[CAMERA]
    object_poses(wanted)[[CABINET, BOWL], 0] += 0.02
    wanted[HAND] += (0.05, -0.04, -0.03)
    wanted[WRIST] = (Rotation.from_rotvec([0, 0.1, 0.2]) * Rotation.from_quat(wanted[WRIST])).as_quat()
    assert env.pose(wanted)
    posed = env.sense()
    for key in (HAND, WRIST):
        np.testing.assert_allclose(posed[key], wanted[key], atol=1e-3)
    np.testing.assert_allclose(object_poses(posed)[:, POSITION], object_poses(wanted)[:, POSITION], atol=1e-6)
    assert (env.look(draft=True)[CAMERA] != before).mean() > 0.05

    assert not env.pose(wanted | {HAND: wanted[HAND] + (2, 0, 0)})
    object_poses(wanted)[BOWL, :2] = object_poses(wanted)[CABINET, :2] + (0.1, 0)
    env.load(success.states[0], first(success))
    assert not env.pose(wanted)


def test_drawn_objects_move_and_turn_but_neither_float_nor_sink(env, success, monkeypatch):
    expected, look, depths = env.reset(1, None), env.look, []
    model, data = env.world.sim.model._model, env.world.sim.data._data

    def measuring(draft):
        mujoco.mj_collision(model, data)
        depths.append(-data.contact.dist.min(initial=0))
        return look(draft)

    monkeypatch.setattr(env, "look", measuring)
    obs, actions = Draw(TASK, VIEW, [success], starts_of([success])[TASK.name], 8, 60, True, 0).run(env, None)
    assert (obs[CAMERA].shape, actions.shape) == ((60, 128, 128, 3), (60, 8, 7)) and max(depths) < 0.005
    poses, start = object_poses(obs), object_poses(success.obs)[0]
    for thing in (CABINET, PLATE):
        turns = (
            Rotation.from_quat(poses[:, thing, QUATERNION])
            * Rotation.from_quat(start[thing, QUATERNION]).inv()
        )
        assert np.abs(turns.as_rotvec()[:, :2]).max() < 0.01 < turns.as_rotvec()[:, 2].std()
        assert np.ptp(poses[:, thing, 2]) < 0.001 < 0.008 < poses[:, thing, :2].std(axis=0).min()
    carried = poses[:, BOWL, 2] > start[BOWL, 2] + 0.05
    (lifted, _), _ = Subtasks.of(success, TASK.goal_supports).touches
    grip = np.linalg.norm(success.obs[HAND][lifted] - object_poses(success.obs)[lifted, BOWL, POSITION])
    gaps = np.linalg.norm(obs[HAND] - poses[:, BOWL, POSITION], axis=1)
    assert carried.sum() > 5 and np.abs(gaps[carried] - grip).max() < 0.025
    np.testing.assert_equal(env.reset(1, None), expected)  # Later episodes are as they would have been.


@pytest.mark.parametrize("encoder", [THUMBNAILS, None])
def test_samples_wait_on_disk_and_only_a_policy_that_learns_to_see_gets_drafts(success, encoder):
    other = replace(TASK, name="other", instruction="other")
    successes = [success, replace(success, summary=replace(success.summary, task="other"))]

    def run_jobs(jobs):
        for number, job in reversed(list(enumerate(jobs))):  # Workers finish in any order.
            assert job.draft == bool(encoder)
            frames = np.full((job.frames, 64, 64, 3), job.task == other, np.uint8)
            yield (
                number,
                ({CAMERA: frames, "object": frames}, np.full((job.frames, 8, 7), job.task == other, float)),
            )

    policy = SimpleNamespace(obs_keys=[CAMERA], horizon=8, encoder=encoder)
    rollouts = SimpleNamespace(view=VIEW, run_jobs=run_jobs)
    with tempfile.TemporaryFile() as file:
        tracemalloc.start()
        drawn = DrawnExamples(successes, policy, [TASK, other], (), 6000, 0, rollouts, file)
        batch = drawn.sample(64, np.random.default_rng(0))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 6000 * 64 * 64 * 3 / 4 and list(batch.obs) == [CAMERA]
    is_other = np.array(batch.prompts) == "other"
    assert 20 < is_other.sum() < 44
    np.testing.assert_array_equal(batch.obs[CAMERA].reshape(64, -1).mean(axis=1), is_other)
    np.testing.assert_array_equal(batch.actions.mean(axis=(1, 2)), is_other)


def test_a_rehearsed_task_with_the_same_words_is_drawn_too(success, tmp_path):
    """Otherwise the policy tells the two apart by the renderer, and does the old one on exact frames."""
    blank = {CAMERA: np.zeros((len(success.obs_steps), 64 * 64 * 3), np.uint8)}
    twin, unrelated = replace(TASK, name="twin"), replace(TASK, name="unrelated", instruction="other words")
    ours, *rehearsal = (
        replace(success, summary=replace(success.summary, task=task.name), obs=success.obs | blank)
        for task in (TASK, twin, unrelated)
    )
    shape = Interface({CAMERA: 64 * 64 * 3}, 7, TASK.action_convention, "", 4, THUMBNAILS.name)
    policy = DitPolicy(
        PRESETS["small"], shape, lambda words: torch.ones(len(words), 4), THUMBNAILS, torch.device("cpu")
    )
    asked = set()

    def run_jobs(jobs):
        for number, job in enumerate(jobs):
            asked.add(job.task.name)
            yield number, ({CAMERA: blank[CAMERA][: job.frames]}, np.zeros((job.frames, 8, 7)))

    successes = Successes(PriorData([ours], rehearsal, rehearsed_tasks=[twin, unrelated]), [TASK], None)
    settings, rollouts = (
        AutoSettings(clone_updates=1, drawn_frames=30),
        SimpleNamespace(view=VIEW, run_jobs=run_jobs),
    )
    imitation = SelfImitation(policy, successes, [TASK], settings, 0, tmp_path, rollouts)
    imitation.clone([], policy)
    assert (asked, imitation.drawn) == ({TASK.name, "twin"}, 40)
