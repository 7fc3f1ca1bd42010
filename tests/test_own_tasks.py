"""A LIBERO task in the user's own BDDL file."""

import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import MICROWAVE, ctxrl_json, read_episodes, refusal

from ctxrl.backends.sims.libero import catalog, starts
from ctxrl.backends.tasks import resolve_tasks
from ctxrl.core.errors import UsageError

TEXT = catalog.bddl_file(MICROWAVE).read_text()


def test_a_folder_is_a_suite_whose_tasks_and_start_states_travel_with_artifacts():
    official = catalog.start_states(*resolve_tasks([MICROWAVE]), 47)[:2]
    Path("mine").mkdir()
    edited = TEXT.replace("close the microwave", "Shut the oven")
    Path("mine/shut it.bddl").write_text("\ufeff" + edited, newline="\r\n")
    torch.save(official, "mine/shut it.pruned_init")
    tuned = ctxrl_json("finetune", "--task", "mine", "--policy", "random", "--steps", 2, "--time-limit", 2)
    shutil.rmtree("mine")
    moved = shutil.move(tuned["path"], "moved")
    episodes = read_episodes(ctxrl_json("eval", moved, "--episodes", 2, "--workers", 1)["path"])
    assert [episode["prompt"] for episode in episodes] == ["Shut the oven"] * 2
    np.testing.assert_array_equal([episode["init_state"] for episode in episodes], official)


def test_a_task_reaches_a_worker_without_its_file():
    Path("a.bddl").write_text(TEXT)
    (task,) = resolve_tasks(["a.bddl"])
    Path("a.bddl").write_text(TEXT.replace("close the", "shut the"))
    assert resolve_tasks(["a.bddl"])[0].name != task.name and task.official_starts == 0
    assert catalog.problem(pickle.loads(pickle.dumps(task))).language == "close the microwave"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("(:goal", "((:goal", "missing close parenthesis"),
        ("(:language", "(:words", "no :language section"),
        ("(Close microwave_1)", "(Close oven_1)", "its goal names oven_1"),
        ("- porcelain_mug", "- teapot", "teapot"),
    ],
)
def test_a_broken_file_is_named_before_anything_is_written(old, new, message):
    assert old in TEXT
    Path("broken.bddl").write_text(TEXT.replace(old, new))
    line = refusal("collect", "--task", "broken.bddl", "--policy", "random", "--out", "run")
    assert "broken.bddl" in line and message in line and not Path("run").exists()


def test_start_states_that_are_missing_empty_or_hold_code_are_refused():
    class Payload:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    np.save("empty.npy", [])
    with zipfile.ZipFile("code.init", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(Payload()))
    for name, message in (
        ("gone.init", "cannot read"),
        ("empty.npy", "a table"),
        ("code.init", "was not run"),
    ):
        with pytest.raises(UsageError, match=message):
            starts.read(Path(name))
    assert not Path("ran").exists()
