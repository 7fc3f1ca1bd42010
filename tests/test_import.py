import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from commands import MICROWAVE, ctxrl, ctxrl_json, refusal
from demo_files import OSC, counting_demo, imported, robomimic_file, write_file
from scipy.spatial.transform import Rotation

from ctxrl.backends.tasks import resolve_tasks
from ctxrl.core.errors import UsageError
from ctxrl.datasets.artifact import Artifact
from ctxrl.datasets.lineage import training_episodes
from ctxrl.pipeline.store_import import open_or_import

STEM = MICROWAVE.partition("/")[2]


def libero_demo(late):
    """Six steps of an accelerating arm. A frame holds its state's number in its last row, at the left."""
    arm = (np.arange(7.0)[:, None] ** 2).repeat(7, 1)
    seen = np.arange(6) + late
    frames = np.zeros((6, 4, 4, 3), np.uint8)
    frames[:, -1, 0] = 10 + seen[:, None]
    return counting_demo(6) | {
        "states": np.hstack([np.arange(6)[:, None], arm[:6]]),
        "rewards": np.arange(6) == 5,
        "obs/joint_states": arm[seen] + 0.3,  # The replay has drifted.
        "obs/ee_pos": seen[:, None].repeat(3, 1),
        "obs/ee_ori": np.tile([3.3, 0.2, 0], (6, 1)),  # Past π.
        "obs/gripper_states": np.zeros((6, 2)),
        "obs/agentview_rgb": frames,
        "obs/eye_in_hand_rgb": frames,
        "obs/agentview_depth": np.zeros((6, 4, 4, 1)),
    }


@pytest.mark.parametrize(
    ("late", "attributes"),
    [
        (1, {"bddl_file_name": f"/home/a/bddl_files/libero_90/{STEM}.bddl"}),
        (1, {"env_args": {"bddl_file": f"chiliocosm/bddl_files/libero_100/{STEM}.bddl"}}),
        (0, {}),  # Regenerated for VLA training.
    ],
)
def test_libero_observations_precede_their_actions_and_frames_are_upright(late, attributes):
    path = write_file(f"{STEM}_demo.hdf5", [libero_demo(late)], **attributes)
    result, (episode,) = imported(path, simulate=False)
    steps, (task,) = list(range(late, 6)), resolve_tasks([MICROWAVE])
    assert episode.actions[:, 0].tolist() == episode.states[:, 0].tolist() == steps
    assert episode.obs["robot0_eef_pos"][:, 0].tolist() == steps
    assert (episode.obs["agentview_image"][:, 0, 0, 0] - 10).tolist() == steps
    np.testing.assert_allclose(
        episode.obs["robot0_eef_quat"][0], Rotation.from_rotvec([3.3, 0.2, 0]).as_quat()
    )
    assert len(episode.obs) == 5 and {"robot0_gripper_qpos", "robot0_eye_in_hand_image"} < set(episode.obs)
    summary = episode.summary
    assert (summary.task, summary.prompt, summary.outcome) == (MICROWAVE, task.instruction, "unknown")
    assert summary.action_convention == task.action_convention
    assert Artifact.open(result["path"]).manifest.settings["files"][0]["shift"] == late


def test_robomimic_files_are_read_by_their_arrays_and_in_numerical_order():
    frames = np.random.default_rng(0).integers(256, size=(14, 4, 4, 3), dtype=np.uint8)
    demos = [
        counting_demo(steps, attrs={"num_samples": 322}, dones=np.ones(steps), rewards=np.ones(steps))
        | {"obs/wrist": frames[:steps], "obs/force": np.ones(steps + 1)}
        for steps in range(2, 14)
    ]
    result, episodes = imported(robomimic_file("a.hdf5", demos, first=1))
    assert (result["episodes"], result["steps"], result["successes"], result["unlabelled"]) == (12, 90, 0, 12)
    assert [episode.summary.steps for episode in episodes] == list(range(2, 14))
    last = episodes[-1]
    assert (
        last.actions[:, 0].tolist() == last.obs["robot0_pos"][:, 0].tolist() == list(range(13))
    )  # Unclipped.
    assert np.array_equal(last.obs["wrist_image"], frames[:13]) and last.obs["force"].shape == (13, 1)

    with h5py.File("a.hdf5", "a") as file:
        file["mask/valid"] = np.array([b"demo_10", b"demo_2"])
    assert [episode.summary.steps for episode in imported("a.hdf5", split="valid")[1]] == [3, 11]
    with pytest.raises(UsageError, match="the nearest is 'valid'"):
        imported("a.hdf5", split="validation")


def test_the_users_outcome_and_prompt_fill_in_what_the_file_does_not_say():
    nested = {"actions": np.ones((3, 7)), "states/arm/joints": np.ones((3, 7))}
    said = {"success": False, "ep_meta": json.dumps({"lang": "wipe it"})}
    path = write_file("lab.hdf5", [nested | {"attrs": said}, nested])
    first, second = (episode.summary for episode in imported(path, outcome="success")[1])
    assert (first.outcome, first.prompt, second.outcome, second.task) == (
        "failure",
        "wipe it",
        "success",
        "imported/lab",
    )
    assert {episode.summary.prompt for episode in imported(path, prompt="dry it")[1]} == {"dry it"}


def test_files_of_one_task_are_numbered_on_and_a_copy_counts_once():
    Path("files").mkdir()
    robomimic_file("files/a.hdf5", [counting_demo(2), counting_demo(3)])
    robomimic_file("files/b.h5", [counting_demo(4)])
    Path("copy.hdf5").write_bytes(Path("files/a.hdf5").read_bytes())
    _, episodes = imported("files", "copy.hdf5")
    assert [(episode.summary.index, episode.summary.steps) for episode in episodes] == [
        (0, 2),
        (1, 3),
        (2, 4),
    ]


def test_an_import_resumes_and_refuses_a_changed_file():
    path = robomimic_file("a.hdf5", [counting_demo()] * 3)
    imported(path, out="store")
    kept, lost, _ = sorted(Path("store/episodes").iterdir())
    lost.unlink()
    written = kept.stat().st_mtime_ns
    assert imported(path, out="store")[0]["episodes"] == 3 and kept.stat().st_mtime_ns == written
    with pytest.raises(UsageError, match="choose another --out"):
        imported(robomimic_file("a.hdf5", [counting_demo(5)] * 3), out="store")


def hand_at(position):
    return counting_demo() | {
        "actions": np.full((4, 7), 0.8),
        "obs/robot0_eef_pos": np.full((4, 3), position),
    }


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"controller": OSC | {"control_delta": False}}, "absolute"),
        ({"controller": OSC | {"output_max": [0.1] * 3 + [0.5] * 3}}, "delta 0.1 m"),
        ({"controller": {"type": "JOINT_VELOCITY"}}, "joint_velocity"),
        ({"controller": None}, "7 numbers for robosuite/Reach"),
        ({"control_freq": 10}, "10 Hz"),
        ({"demos": [hand_at(0.81)]}, "absolute"),  # Converted, under its old description.
    ],
)
def test_action_conventions_never_mix(other, words):
    usual = robomimic_file("a.hdf5", [hand_at(0.2)], {"type": "BASIC", "body_parts": {"right": OSC}})
    odd = robomimic_file("b.hdf5", **{"demos": [counting_demo()]} | other)
    with pytest.raises(UsageError, match=f"action conventions.*{words}"):
        imported(usual, odd)
    stores = [Artifact.open(imported(path, outcome="success")[0]["path"]) for path in (usual, odd)]
    with pytest.raises(UsageError, match=r"action conventions.*delta 0\.05 m, 0\.5 rad"):
        training_episodes(stores)
    with pytest.raises(UsageError, match="not of that task"):
        imported(odd, task="toy/plain")


def oversized(path):
    with h5py.File(robomimic_file(path, [counting_demo()]), "a") as file:
        file.create_dataset("data/demo_0/obs/big_image", (4, 10**5, 10**5, 3), np.uint8, chunks=(1, 9, 9, 3))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.mkdir(), "holds no .hdf5"),
        (lambda path: path.write_text("a,b\n1,2\n"), "not an HDF5 file"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
        (
            lambda path: path.write_bytes(Path(write_file(path, [counting_demo()])).read_bytes()[:-50]),
            "truncated",
        ),
        (lambda path: h5py.File(path, "w").close(), "no episodes"),
        (lambda path: write_file(path, []), "no episodes"),
        (
            lambda path: write_file(path, [counting_demo(), {"states": np.ones((3, 2))}]),
            "demo_1 has no actions",
        ),
        (lambda path: write_file(path, [counting_demo(0)]), "no actions"),
        (lambda path: write_file(path, [{"actions": np.full((2, 7), np.nan)}]), "not finite"),
        (lambda path: write_file(path, [counting_demo(states=np.ones((2, 9)))]), "4 actions, but 2 rows"),
        (lambda path: write_file(path, [counting_demo()], env_args="{"), "damaged"),
        (oversized, "over the limit"),
    ],
)
def test_a_bad_file_is_refused_by_its_cause_and_nothing_is_written(write, message):
    write(Path("bad.hdf5"))
    with pytest.raises(UsageError, match=rf"bad\.hdf5.*{message}"):
        imported("bad.hdf5")
    assert not Path("runs").exists()


def test_learning_from_a_file_imports_it_once_and_the_same_from_any_directory(monkeypatch):
    demos = [counting_demo(4 + number, attrs={"success": number % 2}) for number in range(4)]
    path = str(Path(robomimic_file("a.hdf5", demos)).absolute())
    first, again = open_or_import(path), open_or_import(path)
    assert first.path == again.path and len(training_episodes([first], successes_only=True)) == 2
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert open_or_import(path).digest() == first.digest()
    with pytest.raises(UsageError, match="--outcome success"):
        open_or_import(robomimic_file(path, [counting_demo()]))
    with pytest.raises(UsageError, match="no observations"):
        open_or_import(robomimic_file(path, [{"actions": np.ones((2, 7)), "attrs": {"success": True}}]))


def test_import_and_export_join_a_pipeline():
    path = robomimic_file("a.hdf5", [counting_demo()])
    store = ctxrl("store", "import", path, "--outcome", "success").stdout
    result = ctxrl_json("store", "export", "-", stdin=store)
    assert (result["episodes"], result["steps"], result["successes"]) == (1, 4, 1)
    assert "exists" in refusal("store", "export", store.strip(), "--out", result["path"])


def test_a_libero_file_of_ones_own_task_keeps_its_instruction():
    problem = {"language_instruction": "stack the cups, gently"}
    path = write_file(
        "mine.hdf5", [counting_demo()], bddl_file_name="/gone/v2_final.bddl", problem_info=problem
    )
    assert imported(path)[1][0].summary.prompt == "stack the cups, gently"


def test_an_observation_that_is_not_finite_is_named():
    demo = counting_demo(attrs={"success": True})
    demo["obs/robot0_pos"] = np.array([[0], [1], [np.nan], [3]])
    with pytest.raises(UsageError, match=r"demo_0.* obs/robot0_pos that are not finite"):
        imported(robomimic_file("demo.hdf5", [demo]))
