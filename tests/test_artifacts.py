import json
import shutil
from pathlib import Path

import filelock
import h5py
import pytest
from commands import MICROWAVE, ctxrl, ctxrl_json, read_episodes, refusal

COLLECT = ("collect", "--task", "toy/plain", "--policy", "toy:0.2", "--out", "run")


def test_the_store_follows_robomimic_with_frames_only_where_the_policy_looked():
    pixels = ("--obs", "pixels", "--image-size", 64)
    result = ctxrl_json("collect", "--task", MICROWAVE, "--policy", "scripted", "--episodes", 1, *pixels)
    (episode,) = read_episodes(result["path"])
    steps = episode["num_samples"]
    assert (result["episodes"], result["steps"], result["successes"]) == (1, steps, 1)
    assert (episode["prompt"], episode["original_prompt"]) == ("close the microwave",) * 2
    assert (episode["task"], episode["outcome"], episode["policy"]) == (MICROWAVE, "success", "scripted")
    assert (
        episode["actions"].shape == (steps, 7) and len(episode["states"]) == len(episode["captions"]) == steps
    )
    assert episode["rewards"].tolist() == episode["dones"].tolist() == [0] * (steps - 1) + [1]
    assert episode["obs_steps"].tolist() == list(range(0, steps, 5))
    frames = episode["obs/agentview_image"]
    assert frames.shape == (len(episode["obs_steps"]), 64, 64, 3)
    assert frames[0, :12].mean() < frames[0, -12:].mean() / 2  # Dark cupboards above a light table.
    with h5py.File(next(Path(result["path"]).glob("episodes/*.h5"))) as file:
        assert file["data/demo_0/obs/agentview_image"].chunks == (1, 64, 64, 3)


def test_only_the_budget_device_and_workers_may_change_on_resuming():
    ctxrl_json(*COLLECT, "--episodes", 2)
    assert ctxrl_json(*COLLECT, "--episodes", 4, "--workers", 1, "--device", "cpu")["episodes"] == 4
    assert "with episodes 4, not 3" in refusal(*COLLECT, "--episodes", 3)
    assert "with seed 0, not 1" in refusal(*COLLECT, "--episodes", 4, "--seed", 1)
    assert "by collect" in refusal("eval", *COLLECT[1:])
    assert ctxrl_json("store", "info", "run")["episodes"] == 4


def test_a_result_is_not_reused_once_its_input_has_grown():
    ctxrl_json(*COLLECT, "--episodes", 12)
    ctxrl_json("train-disc", "run", "--updates", 5, "--out", "disc")
    ctxrl_json(*COLLECT, "--episodes", 14)
    assert "inputs that have changed" in refusal("train-disc", "run", "--updates", 5, "--out", "disc")


def test_nothing_is_overwritten_and_one_run_holds_a_folder():
    Path("run").mkdir()
    Path("run/notes.txt").write_text("mine")
    assert "not a ctxrl artifact" in refusal(*COLLECT)
    assert [path.name for path in Path("run").iterdir()] == ["notes.txt"]
    Path("run/notes.txt").unlink()
    with filelock.FileLock("run/.lock"):
        assert "another run" in refusal(*COLLECT, status=75)
    paths = {ctxrl(*COLLECT[:-2], "--episodes", 1).stdout for _ in range(2)}
    assert len(paths) == 2 and all(Path(path.strip()).parent == Path("runs").absolute() for path in paths)


def test_a_folder_of_artifacts_works_after_it_is_moved():
    ctxrl_json(*COLLECT[:-1], "here/store", "--episodes", 12)
    ctxrl_json("pretrain", "here/store", "--updates", 5, "--out", "here/policy")
    ctxrl_json("collect", "--policy", "here/policy", "--episodes", 2, "--out", "here/own")
    shutil.move("here", "there [red] ü")
    tuned = ctxrl(
        "finetune", "there [red] ü/own", "--steps", 1, "--clone-updates", 2, "--out", "there [red] ü/tuned"
    )
    assert tuned.stdout == f"{Path('there [red] ü/tuned').absolute()}\n"
    shutil.rmtree("there [red] ü/policy")
    assert (
        ctxrl_json("eval", "-", "--episodes", 1, stdin=tuned.stdout)["episodes"] == 1
    )  # A policy stands alone.
    assert "no longer at" in refusal("finetune", "there [red] ü/own")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: next(Path("run/episodes").iterdir()).write_bytes(b"torn"), "cannot read the episode"),
        (lambda: Path("run/manifest.json").write_text("{"), "cannot read"),
        (lambda: Path("run/manifest.json").write_text("[]"), "not a ctxrl manifest"),
        (lambda: Path("run/manifest.json").write_text(json.dumps({"format_version": 99})), "newer ctxrl"),
    ],
)
def test_damage_is_named(damage, message):
    ctxrl_json(*COLLECT, "--episodes", 1)
    damage()
    assert message in refusal("store", "info", "run")
