"""Policies, mappings and whole pipelines on the stand-in."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import chat_server
import numpy as np
import pytest
import tiny_pi05 as tiny
from arms import PATIENT, arm_file, keys, on_arm, outcomes, stand_in, steps
from commands import read_episodes
from serving import stock_server

from ctxrl.backends.openpi_keys import state_vector
from ctxrl.backends.robots.widowx.config import NAMED, Actions, ArmConfig, read_arm_config
from ctxrl.backends.tasks import resolve_tasks
from ctxrl.cli.app import app
from ctxrl.core.errors import UsageError
from ctxrl.datasets.artifact import Artifact
from ctxrl.datasets.lineage import training_episodes
from ctxrl.pipeline.commands import (
    CollectOptions,
    EvaluateOptions,
    FinetuneOptions,
    PretrainOptions,
    SearchPromptsOptions,
    TrainDiscOptions,
)

ROOT = Path(__file__).parents[1]
CLOSING = '[[waypoints]]\nto = [0.3, 0.05, 0.15]\nspread = [0.02, 0.02, 0]\ngripper = "closed"\n'
ALTERNATING = "[ $((CTXRL_INDEX % 2)) = 0 ] && echo success || echo failure"
MANUAL = (ROOT / "docs/widowx.md").read_text()
PI05_RIG = next(block for block in re.findall(r"```toml\n(.*?)```", MANUAL, re.DOTALL) if "pi0" in block)


def test_close_narrows_the_fingers_under_every_convention_and_opposite_ones_never_mix():
    with stand_in() as server:
        for name, closed in (("widowx", 1), ("bridge", 0)):
            on_arm(
                server,
                policy="scripted",
                episodes=1,
                out=name,
                arm=arm_file(f'actions = "{name}"\n{CLOSING}'),
            )
            (episode,) = read_episodes(name)
            assert (episode["actions"][:, 6] == closed).all()
            assert (episode["states"][0, 6], episode["final_state"][6]) == (1, 0)
    np.testing.assert_allclose(*np.split(steps(server), 2))
    with pytest.raises(UsageError, match="mix action conventions"):
        training_episodes([Artifact.open(name) for name in NAMED])


def test_the_mapping_on_paper():
    actions = Actions(order=("gripper", "-y", "x", "yaw"), metres=0.02, radians=0.5, open=0, closed=100)
    command = actions.to_arm(np.array([25, 1, 0.5, -0.2]))
    np.testing.assert_allclose(command, [0.01, -0.02, 0, 0, 0, -0.1, 0.75])
    np.testing.assert_allclose(actions.from_arm(command), [25, 1, 0.5, -0.2])

    state = {
        "robot_tip": ["z", 5, {"of": "gripper", "scale": -2, "offset": 1}],
        "pi0": ["x", "y", "z", "yaw"],
    }
    config = ArmConfig(state=state, cameras={"a_image": "blank", "b_image": "/one", "c_image": "/two"})
    obs = config.observation(
        np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.25]), np.array([[[[1] * 3]], [[[2] * 3]]])
    )
    np.testing.assert_allclose(obs["robot_tip"], [0.3, 5, 0.5])
    assert [obs[f"{name}_image"].max() for name in "abc"] == [0, 1, 2]
    batch = {key: values[None] for key, values in obs.items()}
    np.testing.assert_allclose(state_vector(batch), [[0.1, 0.2, 0.3, 0.6, 0, 0, 0, 0]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[limits]\nstep_meters = 0.01", "nearest is limits.step_metres"),
        ("max_steps = 5", "nearest is episode.max_steps"),
        ("[limits]\nstep_metres = 3", "less than or equal to 0.05"),
        ("[limits]\nstep_metres = nan", "bad limits.step_metres"),
        ("[limits]\nlow = [10, -15, 0]\nhigh = [45, 25, 18]", "in metres"),
        ("[limits]\nhigh = [0.45, 0.25, 0.1]", r"\[0.3, 0.0, 0.15\] is outside"),
        ('[actions]\norder = ["x", "-x"]', "at most once"),
        ('[cameras]\nscene = "/blue"', "ends in _image"),
        ("[limits", "not valid TOML"),
        ("", "is empty"),
    ],
)
def test_a_bad_arm_file_is_explained(text, message):
    Path("arm.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_arm_config(Path("arm.toml"))


def test_an_arm_needs_a_host_and_a_prompt_and_its_options_need_an_arm():
    for spec in ("widowx", "widowx://", "widowx://:5556", "widowx://127.0.0.1:0", "widowx://127.0.0.1:x"):
        with pytest.raises(UsageError, match="widowx://HOST:PORT"):
            resolve_tasks([spec])
    with stand_in() as server, pytest.raises(UsageError, match="--prompt"):
        on_arm(server, prompt=None)
    for command, option in ((CollectOptions, {"dry_run": True}), (SearchPromptsOptions, {"prompt": "reach"})):
        with pytest.raises(UsageError, match="is for a real arm"):
            command(task=["toy/plain"], policy="random", **option).run()


def test_later_stages_inherit_the_arm_its_prompt_and_its_limits():
    config = arm_file(f"[limits]\nstep_metres = 0.004\n{CLOSING}")
    inherited = {"task": [], "prompt": None, "policy": None, "arm": None}
    with stand_in() as server:
        on_arm(server, policy="scripted", episodes=4, arm=config, label_cmd=ALTERNATING, out="demos")
        PretrainOptions(stores=["demos"], updates=3, out="base").run()
        on_arm(server, **inherited | {"policy": "base"}, episodes=4, label_cmd=ALTERNATING, out="rollouts")
        TrainDiscOptions(stores=["rollouts"], updates=3, out="disc").run()
        learning = {"algo": "residual", "steps": 16, "round_episodes": 2, "label_cmd": ALTERNATING}
        tuned = on_arm(server, FinetuneOptions, **inherited, **learning, artifact="disc", out="tuned")
        assert (tuned["env_steps"], tuned["reused_env_steps"]) == (16, 16)
        assert on_arm(server, EvaluateOptions, **inherited, artifact="tuned", episodes=1)["episodes"] == 1
        assert {episode["prompt"] for episode in read_episodes("run")} == {"reach"}
        assert len(steps(server)) == 52 and np.abs(steps(server)[:, :3]).max() <= 0.004

        server.commands.clear()
        with pytest.raises(UsageError, match="labelled for 'reach', not 'wave'"):
            on_arm(server, FinetuneOptions, **inherited | {"prompt": "wave"}, artifact="disc", out="other")
        with pytest.raises(UsageError, match=r"policy acts in .* -1 open.* takes .* \+1 open"):
            on_arm(server, policy="base", arm=arm_file("[actions]\nopen = 1\nclosed = -1"), out="other")
        shutil.rmtree("demos")
        with pytest.raises(UsageError, match="runs that set the limits"):
            on_arm(server, EvaluateOptions, **inherited | {"prompt": "reach"}, artifact="base", out="other")
        assert not server.commands


def test_a_search_shows_its_vlm_stored_frames_and_moves_only_for_episodes(monkeypatch):
    def answer(request):
        return chat_server.completion(
            json.dumps({"summary": "It wandered.", "new_prompts": ["go to the disc"]})
        )

    with chat_server.serving(answer, monkeypatch) as requests, stand_in() as server:
        search = {"vlm": "openai:coach", "preset": "paper", "rounds": 1, "candidates": 1, "rollouts": 1}
        hook = '[ "$CTXRL_PROMPT" = "$CTXRL_GOAL" ] && echo failure || echo success'
        result = on_arm(server, SearchPromptsOptions, label_cmd=hook, **search)
    assert [trial["prompt"] for trial in result["pool"]] == ["go to the disc"]
    assert keys(server) == ["init", *["reset", *["step_action"] * 4] * 2]
    assert len(set(chat_server.images(requests[0]))) > 1


def test_pi05_runs_through_the_manual_s_mapping_only_once_its_convention_is_stated():
    tiny.write(Path("pi05_libero"))
    Path("arm.toml").write_text(f"{PI05_RIG}\n[episode]\nmax_steps = 2\n{PATIENT}")
    with stand_in() as server, stock_server() as (remote, requests):
        for policy in ("pi05:pi05_libero?steps=1", f"{remote}?state_size=7"):
            with pytest.raises(UsageError, match="the policy acts in 'osc_pose"):
                on_arm(server, policy=policy, arm="arm.toml")
            assert not server.commands
            out = policy[:4]
            on_arm(
                server,
                policy=f"{policy}&convention=bridge",
                arm="arm.toml",
                episodes=1,
                device="cpu",
                out=out,
            )
            assert outcomes(out) == [(0, "success", 2)]
            server.commands.clear()
    np.testing.assert_allclose(requests[0]["observation/state"], [0.3, 0, 0.15, 0, 0, 0, 1], atol=1e-9)
    scene = requests[0]["observation/image"].astype(int)
    assert np.nonzero(scene[..., 0] - scene[..., 1] > 100)[1].mean() < 112  # The disc is on the left.
    assert not requests[0]["observation/wrist_image"].any()


def test_the_manual_s_script_runs_unattended_and_then_has_nothing_left_to_do(monkeypatch):
    """On a tiny budget, and with its commands run in this process. benchmarks/widowx.py runs it whole."""
    script = ROOT / "recipes/widowx/finetune.sh"
    assert script.read_text() in MANUAL
    Path("judge").write_text(ALTERNATING)
    budget = {"DEMOS": "2", "UPDATES": "3", "TRIALS": "1", "ROLLOUTS": "2", "STEPS": "132", "JUDGE": "judge"}
    for name, value in budget.items():
        monkeypatch.setenv(name, value)
    with stand_in() as server:
        echo = 'ctxrl() { printf "%s\\t" "$@"; echo; }; source "$0"'
        lines = subprocess.check_output(["bash", "-c", echo, script, server.url, "runs"], text=True)
        for _ in range(2):
            for line in lines.splitlines():
                arguments = line.rstrip("\t").split("\t")
                app(arguments + ["--updates", "3"] * (arguments[0] == "train-disc"), standalone_mode=False)
            assert len(steps(server)) == 12 * (2 + 1 + 2 + 11 + 1)
    assert Artifact.open("runs/finetuned").manifest.results["learner"] == "dsrl"
    assert "+steering-" in read_episodes("runs/after")[0]["policy"]


@pytest.mark.parametrize(
    ("goal", "state", "verdict"),
    [
        ("disc", "0.37 0.11 0.01", "success"),
        ("disc", "0.38 0.12 0.01", "failure"),
        ("table", "0.3 0 0.1", "failure"),
    ],
)
def test_the_manual_s_judge(goal, state, verdict):
    variables = os.environ | {"CTXRL_GOAL": goal, "CTXRL_STATE": state}
    assert (
        subprocess.check_output(["sh", ROOT / "recipes/widowx/judge.sh"], env=variables, text=True)
        == f"{verdict}\n"
    )
