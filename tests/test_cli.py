import json
import os
import pty
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from commands import CTXRL, MICROWAVE, ctxrl, ctxrl_json, read_episodes, refusal

from ctxrl.datasets.prompt_files import read_prompts

RANDOM = ("collect", "--policy", "random")
TOY = ("collect", "--task", "toy/plain", "--policy", "toy:0")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((*RANDOM, "--task", "libero_90/close_the_microwave"), f"the nearest is '{MICROWAVE}'"),
        ((*RANDOM, "--task", "close_the_microwave"), f"the nearest is '{MICROWAVE}'"),
        ((*RANDOM, "--task", "libero_gaol/3"), "the nearest is 'libero_goal/3'"),
        ((*RANDOM, "--task", "libero_gaol"), "the nearest is 'libero_goal'"),
        ((*RANDOM, "--task", "libero_goal/10"), "libero_goal/0 to libero_goal/9"),
        (RANDOM, "give --task"),
        (("collect", "--task", MICROWAVE, "--policy", "scriptd"), "the nearest is 'scripted'"),
        (("collect", "--task", "libero_90/18", "--policy", "scripted"), "cannot do"),
        (("collect", "--task", MICROWAVE, "--policy", "toy:0"), "acts in 'toy velocity'"),
        (("search-prompts", "--task", MICROWAVE, "--policy", "scripted"), "ctxrl pretrain"),
        (("search-prompts", *TOY[1:], "--vlm", "ofline"), "the nearest is 'offline'"),
        ((*TOY, "--obs", "pixel"), "the nearest is 'pixels'"),
        ((*TOY, "--episodes", "0"), "bad --episodes"),
        ((*TOY, "--episodes", "9" * 12), "bad --episodes"),
        ((*TOY, "--episods", "1"), "--episodes"),
        ((*TOY, "--prompt", "a\x1b[2Jb"), r"a\x1b[2Jb"),
        ((*TOY, "--config", "absent.toml"), "absent.toml: No such file"),
        (("finetune", "--svm-weight", "1"), "stalling"),
        (("evl",), "eval"),
        (("train-disc", "absent"), "absent does not exist"),
        (("train-disc", "-"), "standard input is empty"),
        (("finetune", "-"), "standard input is empty"),
        (("eval", "-"), "standard input is empty"),
    ],
)
def test_bad_input_exits_2_with_one_line_and_writes_nothing(arguments, expected):
    assert expected in refusal(*arguments)
    assert not list(Path().iterdir())


def test_a_missing_or_wrong_artifact_is_named():
    ctxrl_json(*TOY, "--episodes", 2, "--out", "successes")
    assert refusal("store", "info", "sucesses").endswith(f"the nearest is {Path('successes').absolute()}")
    assert "is a store" in refusal("eval", "successes")
    assert "drop --json" in refusal("train-disc", "-", stdin='{"path": "successes"}')


def test_a_missing_extra_gives_the_install_command():
    program = "import sys; sys.modules['libero'] = None; from ctxrl.cli.app import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "tasks"], capture_output=True, text=True)
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and "pip install '.[libero]'" in done.stderr


def test_a_missing_system_library_gives_the_apt_line(monkeypatch):
    Path("cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()), prepend=os.pathsep)
    line = refusal(*RANDOM, "--task", MICROWAVE)
    assert "libGL.so.1" in line and "apt-get install libgl1" in line
    assert line.partition("run: ")[2] in (Path(__file__).parents[1] / "README.md").read_text()


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *CTXRL[1:], "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "h5py", "openai", "numpy"}


def test_flags_override_a_file_as_windows_saves_it():
    settings = (
        'task = "toy/plain"\r\npolicy = "toy:0"\r\nepisodes = 3\r\nprompt = "café"\r\nworker-timeout = 99\r\n'
    )
    Path("run.toml").write_bytes(settings.encode("utf-8-sig"))
    episodes = read_episodes(ctxrl_json("collect", "--config", "run.toml", "--episodes", 2)["path"])
    assert [episode["prompt"] for episode in episodes] == ["café"] * 2
    Path("run.toml").write_text("episods = 3")
    assert "the nearest is 'episodes'" in refusal(*TOY, "--config", "run.toml")


@pytest.mark.parametrize(
    ("option", "text", "expected"),
    [
        ("--config", "seed = 1\nsteps =\xa05\n", r"line 2, column 8): 'steps =\xa05'"),
        ("--config", "reward = “svm”\r\n", r"\u201csvm\u201d"),
        ("--config", "\ufeff\r\n", "is empty"),
        ("--pool", "", "holds no prompts"),
    ],
)
def test_a_file_that_is_empty_or_only_looks_right_is_explained(option, text, expected):
    Path("file").write_text(text, encoding="utf-8", newline="")
    assert expected in refusal("finetune", *TOY[1:], option, "file")


def test_a_prompt_file_reads_the_same_as_windows_saves_it():
    Path("pool.txt").write_bytes(
        "[toy/plain] \r\n# Best\r\nshut\xa0the  lid \r\n \r\ncafé".encode("utf-8-sig")
    )
    assert read_prompts(Path("pool.txt"), ["toy/plain"]) == {"toy/plain": ["shut the lid", "café"]}


def test_the_simulator_is_silent_with_an_empty_home_and_closed_input(tmp_path):
    (tmp_path / "home").mkdir()
    environment = {"HOME": str(tmp_path / "home"), "PATH": os.environ["PATH"], "CUDA_VISIBLE_DEVICES": ""}
    command = [
        *CTXRL,
        "eval",
        "scripted",
        "--task",
        MICROWAVE,
        "--episodes",
        "1",
        "--obs",
        "pixels",
        "--json",
    ]
    done = subprocess.run(
        ["sh", "-c", '"$@" <&-', "sh", *command], env=environment, capture_output=True, text=True
    )
    assert json.loads(done.stdout)["per_task"][MICROWAVE]["episodes"] == 1
    assert [line.split()[0] for line in done.stderr.splitlines()] == ["episodes:", "task", MICROWAVE]


def test_progress_is_a_bar_on_a_terminal_and_plain_lines_off_one():
    assert ctxrl(*TOY, "--episodes", 3).stderr == "episodes: 3/3 (3 succeeded)\n"
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    done = subprocess.run(
        [*CTXRL, *TOY, "--episodes", "3"], stdout=subprocess.PIPE, stderr=terminal, env=environment
    )
    assert "━" in os.read(screen, 1 << 16).decode() and done.stdout.count(b"\n") == 1


def test_a_waiting_stage_imports_torch_meanwhile():
    command = [*CTXRL, "train-disc", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as stage:
        deadline = time.monotonic() + 120
        while "libtorch" not in Path(f"/proc/{stage.pid}/maps").read_text():
            assert stage.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
        assert "standard input is empty" in stage.communicate("", timeout=120)[1]


def test_finetunes_help_opens_with_a_dozen_options_and_groups_the_rest():
    sections = dict(re.findall(r"^(\S.*):\n((?:  .*\n)+)", ctxrl("finetune", "--help").stdout, re.MULTILINE))
    flags = {title: re.findall(r"^  (--[\w-]+)", text, re.MULTILINE) for title, text in sections.items()}
    assert list(flags)[:2] == ["Arguments", "Options"] and len(flags["Options"]) == 12 + 3
    assert "--ppo-rate" in flags["PPO (--algo ppo)"] and flags["RLPD (--algo rlpd)"] == ["--hold"]
