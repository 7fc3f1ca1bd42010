"""Nothing that is stored gets lost, or taken for something else."""

import json
import shutil
from pathlib import Path

import numpy as np
from commands import MICROWAVE, ctxrl_json, read_episodes, refusal
from demo_files import episodes_of, exported, imported
from stores import make_artifact, random_episode

from ctxrl.datasets.artifact import Artifact
from ctxrl.datasets.lineage import training_episodes

COLLECT = ("collect", "--task", "toy/plain", "--policy", "toy:0")


def test_a_larger_budget_keeps_the_earlier_weights_and_their_children_get_those():
    ctxrl_json(*COLLECT, "--episodes", 3, "--out", "store")
    first = ctxrl_json("pretrain", "store", "--updates", 5, "--out", "base")["policy"]
    ctxrl_json("collect", "--policy", "base", "--episodes", 1, "--out", "child")
    assert ctxrl_json("pretrain", "store", "--updates", 10, "--out", "base")["policy"] != first
    (parent,) = Artifact.open("child").parents("policy")
    assert parent.path == Path("base/earlier/updates-5").resolve()
    played = ctxrl_json("eval", parent.path, "--episodes", 1)
    assert read_episodes(played["path"])[0]["policy"] == first
    shutil.rmtree("base/earlier")
    assert "has changed since" in refusal("finetune", "child")


def test_a_renamed_or_copied_file_is_read_as_what_it_holds():
    ours, theirs = [random_episode(0), random_episode(1)], random_episode(0, seed=1)
    make_artifact("store", ours)
    make_artifact("other", [theirs])
    first, second = sorted(Path("store/episodes").iterdir())
    first.rename(first.with_name("kept.h5"))
    second.rename(first)
    shutil.copy(next(Path("other/episodes").iterdir()), second)
    found = {episode.summary.seed: episode.actions for episode in episodes_of("store")}
    np.testing.assert_equal(found, {episode.summary.seed: episode.actions for episode in (*ours, theirs)})


def test_a_store_and_its_longer_copy_count_each_episode_once():
    ctxrl_json(*COLLECT, "--episodes", 6, "--out", "store")
    shutil.copytree("store", "copy")
    ctxrl_json(*COLLECT, "--episodes", 12, "--out", "copy")
    for names in (("store", "copy"), ("copy", "store")):
        assert len(training_episodes([*map(Artifact.open, names)])) == 12


def test_a_run_never_resumes_under_other_defaults():
    command = ("finetune", *COLLECT[1:], "--out", "run", "--steps")
    ctxrl_json(*command, 20)
    path = Path("run/manifest.json")
    manifest = json.loads(path.read_text())
    manifest["settings"]["learner_defaults"]["residual"]["restraint"] = 0.5
    path.write_text(json.dumps(manifest))
    assert "was made with learner-defaults" in refusal(*command, 40)
    del manifest["settings"]["learner_defaults"]
    path.write_text(json.dumps(manifest))
    assert "begun by an earlier ctxrl" in refusal(*command, 40)


def test_frames_that_were_not_kept_are_drawn_again():
    command = ("collect", "--task", "robosuite/Lift", "--policy", "scripted", "--episodes", 1)
    command += ("--obs", "pixels", "--image-size", 32)
    ctxrl_json(*command, "--out", "whole")
    ctxrl_json(*command, "--no-keep-frames", "--out", "lean")
    (whole,), (lean,) = read_episodes("whole"), read_episodes("lean")
    assert "obs/agentview_image" not in lean and lean["dropped_frames"] == 32
    (drawn,) = imported(exported("lean", fill="hold"))[1]
    assert np.abs(drawn.obs["agentview_image"].astype(int) - whole["obs/agentview_image"]).mean() < 1


def test_a_run_whose_frames_cannot_fit_says_so_before_it_starts():
    command = ("collect", "--task", MICROWAVE, "--policy", "random", "--obs", "pixels", "--out", "run")
    assert "give --no-keep-frames" in refusal(*command, "--image-size", 1024, "--episodes", 1_000_000)
    assert "lower --workers" in refusal(*command, "--workers", 512)
    assert not Path("run").exists()


def test_of_two_copies_of_an_episode_the_corrected_label_counts():
    stores = [make_artifact("first", [random_episode(0)])]
    stores += [make_artifact("second", [random_episode(0, "failure", corrections=1)])]
    for given in (stores, stores[::-1]):
        assert [episode.summary.outcome for episode in training_episodes(given)] == ["failure"]
