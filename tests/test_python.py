"""The Python interface, from a script and from a notebook."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import assert_same_episodes, ctxrl_json, read_episodes

import ctxrl

TOY = {"task": "toy/plain", "policy": "toy:0.24"}
# Each stage's command, function, input and options.
STAGES = [
    ("collect", ctxrl.collect, [], TOY | {"episodes": 20}),
    ("pretrain", ctxrl.pretrain, ["collect"], {"updates": 50}),
    ("search-prompts", ctxrl.search_prompts, [], TOY | {"rounds": 1, "seed": 3}),
    ("train-disc", ctxrl.train_disc, ["collect", "search-prompts"], {"updates": 20}),
    ("finetune", ctxrl.finetune, ["train-disc"], {"policy": "pretrain", "steps": 400, "clone_updates": 10}),
    ("eval", ctxrl.evaluate, ["finetune"], {"episodes": 4, "min_success": 0}),
]


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.suffix in (".safetensors", ".txt", ".jsonl"))
    manifest = json.loads(Path(folder, "manifest.json").read_text())
    return (
        {path.relative_to(folder): path.read_bytes() for path in files},
        manifest["settings"],
        manifest["results"],
    )


def test_the_functions_and_the_commands_give_identical_artifacts(tmp_path, monkeypatch):
    for side in ("python", "shell"):
        (tmp_path / side).mkdir()
    for command, function, inputs, options in STAGES:
        monkeypatch.chdir(tmp_path / "shell")
        flags = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]
        printed = ctxrl_json(command, *inputs, *flags, "--out", command)
        monkeypatch.chdir(tmp_path / "python")
        result = function(*inputs, **options, out=command)
        assert result.model_dump(mode="json", exclude_unset=True) == printed | {"path": str(result.path)}
        assert contents(result) == contents(printed["path"])
        if episodes := read_episodes(printed["path"]):
            assert_same_episodes(read_episodes(result), episodes)
    before = ctxrl.evaluate("pretrain", episodes=4)
    compared = ctxrl.compare(before, result).model_dump(mode="json", exclude_unset=True)
    assert compared == ctxrl_json("compare", before.path, result.path) and result.passed
    assert result.per_task["toy/plain"].successes == result.successes


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ctxrl.collect(**TOY, episods=3), "the nearest is 'episodes'"),
        (lambda: ctxrl.collect(**TOY, episodes=0), "bad --episodes"),
        (lambda: ctxrl.collect("toy:0"), "by name"),
        (lambda: ctxrl.finetune(**TOY, algo="dsrl", ppo_rate=0.1), "has no effect"),
        (lambda: ctxrl.pretrain(), "missing stores"),
        (lambda: ctxrl.load_policy("scripted"), "reads the simulator"),
        (lambda: ctxrl.open_store("nowhere"), "does not exist"),
    ],
)
def test_bad_input_raises_where_a_command_exits_2(call, message):
    with pytest.raises(ctxrl.UsageError, match=message):
        call()


def test_a_loaded_policy_acts_and_a_store_is_a_sequence_of_episodes(toy_base):
    episodes, policy = ctxrl.open_store(toy_base.parent / "store"), ctxrl.load_policy(toy_base)
    assert [episode.summary for episode in episodes] == episodes.summaries and len(episodes) == 20
    first = {key: rows[0] for key, rows in episodes[0].obs.items()}
    actions = policy.act(first, "close the box")
    assert actions.shape == (8, 2) and actions[:4, 0].mean() > 0.5  # Towards the goal.
    np.testing.assert_array_equal(ctxrl.load_policy(toy_base).act(first, "close the box"), actions)


def test_importing_is_instant_and_a_script_needs_no_guard():
    Path("script.py").write_text(
        "import sys, ctxrl\n"
        "assert not {'numpy', 'pydantic'} & set(sys.modules)\n"
        "print(ctxrl.evaluate('toy:0', task='toy/plain', episodes=2).success_rate)\n"
    )
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert done.stdout == "1.0\n" and "2/2" in done.stderr
