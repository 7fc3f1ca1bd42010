"""Imports and exports that load stored states into the real simulators."""

from dataclasses import replace
from xml.etree import ElementTree

import h5py
import numpy as np
from commands import MUG_TASK
from demo_files import OSC, episodes_of, exported, imported, write_file
from stores import make_artifact

from ctxrl.backends.tasks import demonstrator, make_env, resolve_tasks
from ctxrl.core.episode import Plan
from ctxrl.core.protocols import View
from ctxrl.core.rollout.jobs import Play

SETUP = {"robots": ["Panda"], "controller_configs": OSC}


def record(name, view, **changes):
    """A scripted episode, and its scene."""
    task = replace(resolve_tasks([name])[0], **changes)
    env = make_env(task, view)
    episode = Play(Plan(task, 0, 5, task.instruction), view, "scripted", demonstrator([task])).run(env, None)
    scene = env.world.sim.model.get_xml()
    env.close()
    return episode, scene


def raw(episode, steps=None, **attributes):
    return {"states": episode.states[:steps], "actions": episode.actions[:steps], "attrs": attributes}


def test_a_raw_libero_recording_gains_the_outcome_and_observations_of_its_environment():
    episode, scene = record(MUG_TASK, View())
    fallen = raw(episode, model_file=scene) | {"states": episode.states.copy()}
    fallen["states"][:, 12] = 0  # The first mug's height.
    demos = [
        raw(episode, model_file=scene),  # Only its last action, whose result is not stored, succeeds.
        fallen,
        raw(episode, 20),
        raw(episode, 20, model_file=scene),
        raw(episode, model_file=scene.replace("porcelain_mug_1_joint0", "teapot_1_joint0")),
        raw(episode) | {"states": episode.states[:, :-1]},
    ]
    path = write_file("demo.hdf5", demos, first=1, env_info=SETUP, bddl_file_name=f"/gone/{MUG_TASK}.bddl")
    _, episodes = imported(path)
    assert [found.summary.outcome for found in episodes] == [
        "success",
        "unknown",
        "unknown",
        "failure",
        "unknown",
        "unknown",
    ]
    assert [bool(found.obs) for found in episodes] == [True, False, True, True, False, False]
    whole = episodes[0]
    for field in ("task", "prompt", "original_prompt", "action_convention", "steps"):
        assert getattr(whole.summary, field) == getattr(episode.summary, field)
    assert whole.obs.keys() == episode.obs.keys()
    for key, rows in episode.obs.items():  # LIBERO observes one substep before the state is taken.
        np.testing.assert_allclose(whole.obs[key], rows, atol=0.01)
    microwave = slice(3)
    np.testing.assert_allclose(
        whole.obs["object"][:, microwave], episode.obs["object"][:, microwave], atol=1e-5
    )
    assert np.abs(episodes[2].obs["object"][0, microwave] - episode.obs["object"][0, microwave]).max() > 1e-4


def test_a_raw_robosuite_recording_is_checked_unless_it_is_another_robots():
    lift, scene = record("robosuite/Lift", View())
    path = write_file("demo.hdf5", [raw(lift, model_file=scene), raw(lift, 3)], env="Lift", env_info=SETUP)
    result, (whole, cut) = imported(path)
    assert (result["tasks"], whole.summary.outcome, cut.summary.outcome) == (
        ["robosuite/Lift"],
        "success",
        "failure",
    )
    np.testing.assert_allclose(whole.obs["object"], lift.obs["object"], atol=0.01)
    path = write_file("other.hdf5", [raw(lift)], env="Lift", env_info=SETUP | {"robots": "Sawyer"})
    assert imported(path)[0]["unlabelled"] == 1


def test_stored_states_are_rendered_for_an_import_and_between_an_exports_looks():
    lift, _ = record("robosuite/Lift", View("pixels", 32), max_steps=7)
    path = exported(make_artifact("store", [lift]).path)
    with h5py.File(path) as file:
        hand, frames = (file[f"data/demo_0/obs/{key}"][()] for key in ("robot0_eef_pos", "agentview_image"))
    assert len(lift.obs_steps) == 2 and len(np.unique(hand, axis=0)) == len(np.unique(frames, axis=0)) == 7
    np.testing.assert_equal(vars(imported(path)[1][0]), vars(episodes_of("store")[0]))

    path = write_file("demo.hdf5", [raw(lift)], env="Lift", env_info=SETUP)
    _, (rendered,) = imported(path, obs="pixels", image_size=32)
    assert np.abs(rendered.obs["agentview_image"].astype(int) - frames).mean() < 1


def test_a_success_on_a_moved_peg_is_not_judged_against_the_usual_one():
    square, scene = record("robosuite/Square", View())
    tree = ElementTree.fromstring(scene)
    tree.find("worldbody/body[@name='peg1']").set("pos", "0.1 -0.2 0.85")
    demos = [raw(square, model_file=scene), raw(square, 20, model_file=ElementTree.tostring(tree, "unicode"))]
    _, episodes = imported(write_file("demo.hdf5", demos, env="NutAssemblySquare", env_info=SETUP))
    assert [episode.summary.outcome for episode in episodes] == ["success", "unknown"]
