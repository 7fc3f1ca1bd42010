import json
from importlib import metadata

import chat_server
import pytest
from arms import stand_in
from commands import ctxrl
from serving import stock_server

from ctxrl.core.errors import CtxrlError
from ctxrl.pipeline import doctor


def examine(*arguments):
    done = ctxrl("doctor", *arguments, "--json")
    return done.returncode, {entry["check"]: entry for entry in json.loads(done.stdout)["checks"]}


def test_it_renders_and_reaches_each_server_without_moving_the_arm(monkeypatch):
    with (
        stand_in() as arm,
        stock_server() as (policy, _),
        chat_server.serving(lambda request: chat_server.completion("black"), monkeypatch) as questions,
    ):
        _, found = examine(
            "--task", "robosuite/Lift", "--task", arm.url, "--policy", policy, "--vlm", "openai:m"
        )
    assert all(found[name]["ok"] for name in ("robosuite/Lift", arm.url, "policy", "vlm", "gpu")), found
    assert "agentview_image" in found["robosuite/Lift"]["detail"]
    assert not arm.commands and len(chat_server.images(*questions)) == 1


def test_each_fault_comes_with_its_fix_and_the_other_checks_still_run(monkeypatch):
    with stock_server() as (gone, _):
        pass
    with chat_server.serving(lambda request: chat_server.completion(""), monkeypatch):
        status, found = examine("--task", "toy/plain", "--policy", f"{gone}?retries=0", "--vlm", "openai:m")
    assert status == 1 and found["toy/plain"]["ok"] and not found["policy"]["ok"]
    assert "ctxrl serve" in found["policy"]["detail"] and "--vlm-tokens" in found["vlm"]["detail"]


def test_a_version_outside_the_requirements_gets_its_pip_line(monkeypatch):
    wanted = [
        "numpy>=1",
        "mujoco==0.1; extra == 'libero'",
        "absent; extra == 'libero'",
        "ruff<0; extra == 'dev'",
    ]
    monkeypatch.setattr(metadata, "requires", lambda name: wanted)
    with pytest.raises(CtxrlError, match=r"^mujoco is [\d.]+; run: uv pip install 'mujoco==0.1'$"):
        doctor._versions()


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("fin", ["finetune"]),
        ("store i", ["info", "import"]),
        ("eval --min", ["--min-success"]),
        ("finetune --algo ds", ["dsrl", "dsrl-na"]),
        ("collect --obs p", ["pixels"]),
    ],
)
def test_the_shell_completes_commands_options_and_choices(monkeypatch, typed, offered):
    monkeypatch.setenv("_CTXRL_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"ctxrl {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    assert ctxrl().stdout.split() == offered
