"""Labels and resets: by keys in a real terminal, by commands, by a VLM, and afterwards."""

import contextlib
import fcntl
import json
import os
import pty
import select
import subprocess
import termios
import time
from pathlib import Path

import chat_server
import h5py
import pytest
from arms import arm_file, keys, on_arm, outcomes, stand_in, steps
from commands import CTXRL, read_episodes, refusal

from ctxrl.core.errors import CtxrlError, UsageError
from ctxrl.datasets.artifact import Artifact
from ctxrl.datasets.lineage import training_episodes
from ctxrl.datasets.store import Store
from ctxrl.pipeline.commands import EvaluateOptions, LabelOptions


class Terminal:
    def __init__(self, keyboard, process):
        self.keyboard, self.process, self.screen = keyboard, process, b""

    def answer(self, question, typed):
        while question.encode() not in self.screen:
            assert select.select([self.keyboard], [], [], 30)[0], self.screen
            self.screen += os.read(self.keyboard, 4096)
        self.screen = self.screen.partition(question.encode())[2]
        self.press(typed)

    def press(self, typed):
        os.write(self.keyboard, typed.encode())

    def start(self, index):
        self.answer("sends the arm to its start pose", "\r")
        self.answer(f"starts episode {index}", "\r")


@contextlib.contextmanager
def in_terminal(arguments, status=0, stdin=""):
    """All three standard streams are pipes, so that keys and questions can only use the terminal."""
    keyboard, device = pty.openpty()
    modes = termios.tcgetattr(device)
    with subprocess.Popen(
        [*CTXRL, *arguments.split()],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(device, termios.TIOCSCTTY, 0),
    ) as process:
        try:
            process.stdin.write(stdin)
            process.stdin.close()
            yield Terminal(keyboard, process)
            assert process.wait(30) == status, process.stderr.read()
            assert process.stdout.read() == ("" if status else f"{Path('run').absolute()}\n")
            assert termios.tcgetattr(device) == modes
        finally:
            process.kill()
            os.close(keyboard)
            os.close(device)


def relabel(**options):
    return LabelOptions(store="run", **options).run()


def test_an_operator_labels_by_key_and_loses_nothing_by_stopping():
    with stand_in() as server:
        command = (
            f"collect --task {server.url} --prompt reach --policy - --arm {arm_file()} --episodes 4 --out run"
        )
        with in_terminal(command, status=130, stdin="random\n") as terminal:
            terminal.answer("sends the arm to its start pose", "x")
            time.sleep(0.1)
            assert not server.commands
            terminal.press("\r")
            terminal.answer("starts episode 0", "\r")
            terminal.answer("[s]uccess", "\x1b[D")  # The left arrow is no D.
            time.sleep(0.1)
            assert outcomes() == [(0, "unknown", 4)]
            terminal.press("S")
            terminal.start(1)
            terminal.answer("[s]uccess", "d")
            terminal.start(2)
            terminal.answer("[s]uccess", "\x03")  # Ctrl-C
        assert outcomes() == [(0, "success", 4), (1, "discarded", 4), (2, "unknown", 4)]

        with in_terminal(command, status=130, stdin="random\n") as terminal:
            terminal.answer("first and last frames are in", "f")
            terminal.start(3)
            terminal.answer("[s]uccess", "q")
        assert len(steps(server)) == 16
    with in_terminal("label run") as terminal:
        terminal.answer("Episode 3", "s")
    assert [outcome for _, outcome, _ in outcomes()] == ["success", "discarded", "failure", "success"]
    assert {episode["labelled_by"] for episode in read_episodes("run")} == {"operator"}
    assert [episode.summary.index for episode in training_episodes([Artifact.open("run")])] == [0, 2, 3]


def test_a_key_ends_an_episode_under_way():
    with stand_in(speed=10.0) as server:
        arm = arm_file(max_steps=3000)
        command = f"collect --task {server.url} --prompt reach --policy random --arm {arm} --out run"
        with in_terminal(command, status=130) as terminal:
            for index, key in enumerate("sq"):
                before = len(steps(server))
                terminal.start(index)
                while len(steps(server)) < before + 2:
                    assert terminal.process.poll() is None
                    time.sleep(0.01)
                terminal.press(key)
    (_, first, one), (_, second, other) = outcomes()
    assert (first, second, one + other) == ("success", "aborted", len(steps(server)))


def test_without_a_terminal_or_hooks_nothing_moves():
    with stand_in() as server:
        options = f"collect --task {server.url} --prompt reach --policy random".split()
        assert "--label-cmd or --label-vlm, and --reset-cmd" in refusal(*options, start_new_session=True)
    assert not server.commands and not Path("runs").exists()


def test_hooks_get_text_as_text_and_the_episode_is_stored_first():
    prompt = "lift $(touch a) `touch b`; touch c '\""
    hook = (
        'cp "$CTXRL_EPISODE" copy.h5; cp "$CTXRL_PICTURE" copy.png; printenv CTXRL_PROMPT CTXRL_STATE >seen'
    )
    with stand_in() as server:
        on_arm(server, episodes=1, prompt=prompt, label_cmd=f"{hook}; printf 'hmm\\n Failure\\r\\n\\n'")
    (episode,), (seen, state) = read_episodes("run"), Path("seen").read_text().splitlines()
    assert seen == prompt and not any(Path(name).exists() for name in "abc")
    assert list(map(float, state.split())) == pytest.approx(episode["final_state"], abs=1e-6)
    assert episode["final_state"][:3] == pytest.approx(
        episode["init_state"][:3] + steps(server)[:, :3].sum(axis=0)
    )
    assert (episode["outcome"], episode["labelled_by"]) == ("failure", "command")
    with h5py.File("copy.h5") as file:
        assert file["data/demo_0"].attrs["outcome"] == "unknown"
    assert Path("copy.png").read_bytes().startswith(b"\x89PNG")
    assert "printenv" not in Path("run/manifest.json").read_text()


@pytest.mark.parametrize(
    ("hook", "message"),
    [("echo success; exit 1", "exit status 1"), ("echo yes", "not 'yes'"), ("echo stop", "stopped")],
)
def test_a_failed_hook_loses_nothing_and_the_episode_is_not_played_again(hook, message):
    with stand_in() as server:
        with pytest.raises(CtxrlError, match=message):
            on_arm(server, episodes=2, label_cmd=hook)
        assert outcomes() == [(0, "unknown", 4)]
        on_arm(server, episodes=2, label_cmd='[ "$CTXRL_JUST_ENDED" = 1 ] && echo success || echo failure')
    assert outcomes() == [(0, "failure", 4), (1, "success", 4)] and len(steps(server)) == 8


def test_a_resumed_run_resets_as_a_fresh_one_does():
    with stand_in() as server:
        sequences, hook = [], 'echo "$CTXRL_INDEX" >>scenes'
        for episodes in (1, 2, 2):
            on_arm(server, episodes=episodes, reset_cmd=hook)
            sequences.append(keys(server))
            server.commands.clear()
        assert sequences == [["init", "reset", *["step_action"] * 4]] * 2 + [[]]
        assert Path("scenes").read_text() == "0\n1\n"
        with pytest.raises(CtxrlError, match="--reset-cmd failed"):
            on_arm(server, episodes=3, reset_cmd="false")
        assert keys(server) == ["init", "reset"]


def test_a_vlm_judges_from_a_picture_and_is_asked_again_after_nonsense(monkeypatch):
    replies = iter(['{"success": "maybe"}', '{"success": true}', '{"success": false}', *["no idea"] * 4])
    with (
        chat_server.serving(lambda request: chat_server.completion(next(replies)), monkeypatch) as requests,
        stand_in() as server,
        pytest.raises(CtxrlError, match="no usable reply"),
    ):
        on_arm(server, episodes=3, label_cmd=None, label_vlm="openai:judge")
    assert [
        (found["outcome"], found["labelled_by"], found["label_model"]) for found in read_episodes("run")
    ] == [("success", "model", "judge"), ("failure", "model", "judge"), ("unknown", "", "")]
    assert len(chat_server.images(requests[0])) == 1 and '"reach"' in chat_server.text(requests[0])


def test_a_correction_keeps_the_earlier_label_and_reaches_the_results():
    with stand_in() as server:
        assert on_arm(server, EvaluateOptions, episodes=3)["success_rate"] == 1
        before = Artifact.open("run").digest()
        relabel(episode=[0], outcome="failure")
        relabel(episode=[1], label_cmd="echo discard")
        results = Artifact.open("run").manifest.results
        assert (results["success_rate"], results["discarded"], results["corrections"]) == (0.5, 1, 2)
        assert Artifact.open("run").digest() != before
        assert on_arm(server, EvaluateOptions, episodes=3) == {"path": str(Path("run").absolute()), **results}
    assert len(steps(server)) == 12
    assert outcomes() == [(0, "failure", 4), (1, "discarded", 4), (2, "success", 4)]
    corrected = read_episodes("run")[0]
    assert corrected["labelled_by"] == "operator"
    assert json.loads(corrected["earlier_labels"]) == [
        {"outcome": "success", "labelled_by": "command", "label_model": ""}
    ]
    with pytest.raises(UsageError, match="no episode 7"):
        relabel(episode=[7], outcome="success")


def test_an_episode_from_before_labels_still_opens():
    with stand_in() as server:
        on_arm(server, episodes=1)
    store = Store(Path("run"))
    with h5py.File(store.files()[0], "r+") as file:
        demo = file["data/demo_0"]
        del demo["final_obs"], demo["final_state"]
        for name in ("labelled_by", "label_model", "corrections", "attempt"):
            del demo.attrs[name]
    episode = store.read(store.summaries()[0])
    assert (episode.summary.success, episode.summary.labelled_by, len(episode.actions)) == (True, "", 4)
