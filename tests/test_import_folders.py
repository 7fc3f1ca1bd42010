"""LeRobot's datasets and Bridge's trajectories."""

import json
import pickle
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from commands import ctxrl_json
from demo_files import episodes_of, exported, imported
from PIL import Image

from ctxrl.backends.sims.panda import ACTION_CONVENTION
from ctxrl.core.errors import UsageError
from ctxrl.core.files import write_json

STEPS, SIDE = 4, 32


def frame(number):
    """Its left half tells its number."""
    pixels = np.zeros((SIDE, SIDE, 3), np.uint8)
    pixels[:, : SIDE // 2] = 20 + 25 * number
    return pixels


def filmed_dataset(prompt, camera="image", fps=10):
    """Two episodes in one table and one video, as in v3.0."""
    root, feature, numbers = Path("theirs"), f"observation.images.{camera}", np.arange(2 * STEPS)

    def table(name, **columns):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), root / name)

    rows = {
        "action": [[float(n)] * 7 for n in numbers],
        "observation.state": [[0, 0, 0, np.pi, 0, 0, 1, 2]] * 8,
    }
    table("data/chunk-000/file-000.parquet", episode_index=numbers // STEPS, task_index=0 * numbers, **rows)
    table("meta/tasks.parquet", task_index=[0], __index_level_0__=[prompt])
    where = {"chunk_index": [0, 0], "file_index": [0, 0], "from_timestamp": [0, STEPS / fps]}
    where = {f"videos/{feature}/{key}": values for key, values in where.items()}
    table("meta/episodes/chunk-000/file-000.parquet", episode_index=[0, 1], **where)
    writer = imageio_ffmpeg.write_frames(root / "film-0.mp4", (SIDE, SIDE), fps=fps, quality=10)
    for content in (None, *map(frame, numbers)):
        writer.send(content)
    writer.close()
    features = {name: {"dtype": "float32", "shape": [len(values[0])]} for name, values in rows.items()}
    features[feature] = {"dtype": "video", "shape": [SIDE, SIDE, 3]}
    info = {
        "codebase_version": "v3.0",
        "fps": fps,
        "total_episodes": 2,
        "video_path": "film-{file_index}.mp4",
    }
    write_json(root / "meta/info.json", info | {"features": features})
    return root


def trajectory(folder, steps=STEPS):
    (folder / "images0").mkdir(parents=True)
    for number in range(steps + 1):
        Image.fromarray(frame(number)).save(folder / f"images0/im_{number}.jpg", quality=100)
    states = np.arange(steps + 1.0)[:, None].repeat(7, 1)
    (folder / "obs_dict.pkl").write_bytes(pickle.dumps({"full_state": states}, protocol=2))
    (folder / "policy_out.pkl").write_bytes(
        pickle.dumps([{"actions": row} for row in states[:-1]], protocol=4)
    )
    (folder / "lang.txt").write_text("put the spoon in the pot\nconfidence: 1\n")


def numbers_in(frames, column=0):
    return np.rint((frames[:, 5, column, 0].astype(int) - 20) / 25).tolist()


@pytest.mark.parametrize("version", ["3.0", "2.1"])
def test_an_export_comes_back_with_its_keys_outcomes_and_convention(version):
    options = ("--task", "toy/plain", "--obs", "pixels", "--image-size", 16, "--episodes", 4, "--workers", 1)
    store = ctxrl_json("eval", "toy:0.2", *options)["path"]
    _, episodes = imported(exported(store, format="lerobot", lerobot_version=version, fps=5, fill="hold"))
    for ours, back in zip(episodes_of(store), episodes, strict=True):
        for name in ("task", "outcome", "prompt", "action_convention", "evaluation"):
            assert getattr(back.summary, name) == getattr(ours.summary, name)
        np.testing.assert_allclose(back.actions, ours.actions, atol=1e-6)
        assert back.obs.keys() == ours.obs.keys()
        for key, rows in ours.obs.items():
            np.testing.assert_allclose(back.obs[key][ours.obs_steps], rows, atol=1e-6)


def test_lerobots_libero_is_unmirrored_and_each_episode_finds_its_part_of_the_video():
    _, (_, second) = imported(filmed_dataset("turn on the stove"), outcome="success")
    assert (second.summary.task, second.summary.action_convention) == (
        "libero_goal/turn_on_the_stove",
        ACTION_CONVENTION,
    )
    assert (
        numbers_in(second.obs["agentview_image"], column=-1) == second.actions[:, 0].tolist() == [4, 5, 6, 7]
    )
    np.testing.assert_allclose(second.obs["robot0_eef_quat"][0], [1, 0, 0, 0], atol=1e-6)


def test_what_a_dataset_does_not_say_is_asked_for():
    root, task = filmed_dataset("wave", camera="front", fps=20), {"task": "libero_goal/7"}
    assert imported(root)[1][0].summary.action_convention == "7 numbers for imported/theirs; 20 Hz"
    for options, message in (
        (task, "give --convention"),
        (task | {"convention": "libero"}, "give --camera front=agentview"),
        ({"convention": "bridge"}, "20 steps a second, but"),
        ({"camera": ["frnt=top"]}, "the nearest is 'front_image'"),
    ):
        with pytest.raises(UsageError, match=message):
            imported(root, **options)
    _, (first, _) = imported(root, **task, convention="libero", camera=["front=agentview"], image_size=16)
    assert (
        numbers_in(first.obs["agentview_image"]) == [0, 1, 2, 3]
        and first.obs["agentview_image"].shape[1] == 16
    )


def test_an_incomplete_dataset_is_refused_before_anything_is_written():
    root = filmed_dataset("wave")
    (root / "film-0.mp4").unlink()
    with pytest.raises(UsageError, match=r"damaged or incomplete.*film-0.mp4"):
        imported(root)
    write_json(
        root / "meta/info.json", json.loads((root / "meta/info.json").read_text()) | {"total_episodes": 3}
    )
    with pytest.raises(UsageError, match="holds 2 of its 3 episodes"):
        imported(root)
    assert not Path("runs").exists()


def test_bridges_trajectories_come_in_order_and_early_ones_lose_their_cameras_delay():
    trajectory(Path("raw/2021-06-01_10-00-00/raw/traj_group0/traj0"))
    for number, steps in ((10, 3), (9, 2)):
        trajectory(Path(f"raw/2022-01-01_10-00-00/raw/traj_group0/traj{number}"), steps)
    _, (early, ninth, tenth) = imported("raw", outcome="success")
    assert (numbers_in(early.obs["scene_image"]), early.actions[:, 0].tolist()) == ([1, 2, 3], [0, 1, 2])
    assert (
        numbers_in(tenth.obs["scene_image"])
        == tenth.actions[:, 0].tolist()
        == tenth.obs["robot_state"][:, 0].tolist()
    )
    assert (ninth.summary.steps, ninth.summary.prompt) == (2, "put the spoon in the pot")
    assert ninth.summary.action_convention == "widowx: delta 1 m, 1 rad; gripper +1 open, +0 closed; 5 Hz"
    next(Path("raw").rglob("obs_dict.pkl")).write_bytes(pickle.dumps({"full_state": print}))
    with pytest.raises(UsageError, match=r"obs_dict.pkl.*builtins.print"):
        imported("raw")
