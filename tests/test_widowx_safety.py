"""Whatever goes wrong, the arm gets no further command, and stored episodes stay whole."""

import errno
import os
import pickle
import pickletools
import signal
import subprocess
import time
from pathlib import Path

import lz4.frame
import numpy as np
import pytest
from arms import arm_file, keys, on_arm, outcomes, stand_in, steps
from commands import CTXRL, read_episodes
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from ctxrl.backends.policies.uniform import RandomPolicy
from ctxrl.backends.robots.widowx import link, wire
from ctxrl.backends.robots.widowx.config import Limits
from ctxrl.backends.robots.widowx.driver import WidowX
from ctxrl.backends.robots.widowx.guard import Guard
from ctxrl.backends.robots.widowx.stand_in import StandIn
from ctxrl.backends.tasks import make_env, resolve_tasks
from ctxrl.core.errors import BusyError, CtxrlError, UsageError
from ctxrl.core.protocols import View
from ctxrl.pipeline.commands import FinetuneOptions
from ctxrl.pipeline.options import NoResult

EPISODE = ["reset", *["step_action"] * 4]


def acting(monkeypatch, action):
    """Make `random` return `action()`, one step at a time."""
    monkeypatch.setattr(
        RandomPolicy,
        "act",
        lambda _, obs, prompts, rngs: {"actions": np.array([[action()]] * len(rngs), float)},
    )


@pytest.mark.parametrize(
    ("fault", "timing", "message", "sent"),
    [
        ("frozen-camera", "reply = 10\nstale = 10", "/blue/image_raw is frozen", 2),
        ("stale-camera", "reply = 10", "picture is stale", 2),
        ("silence", "reply = 1", "did not answer step_action within 1 s", 3),
        ("refusal", "reply = 10\nstale = 10", "refused step_action", 3),
        ("nan-state", "reply = 10\nstale = 10", "not 7 finite numbers", 2),
        ("blocked", "reply = 10\nstale = 10", "0.06 m from its target", 4),
    ],
)
def test_a_fault_stops_all_commands_and_a_person_can_resume(fault, timing, message, sent, monkeypatch):
    acting(monkeypatch, lambda: [0, 1, 0, 0, 0, 0, -1])
    arm = arm_file("[limits]\nlag_metres = 0.05", timing=f"[timing]\n{timing}")
    with stand_in(fault=fault, fault_after=6) as server:
        with pytest.raises(CtxrlError, match=message):
            on_arm(server, episodes=3, arm=arm)
        time.sleep(0.1)
        assert keys(server) == ["init", *EPISODE, *EPISODE[: 1 + sent]]
        assert outcomes() == [(0, "success", 4), (1, "aborted", sent)]
        assert message in read_episodes("run")[1]["error"]

        kept = {path: path.read_bytes() for path in Path("run/episodes").iterdir()}
        server.commands.clear()
        result = on_arm(server, episodes=3, arm=arm_file("[limits]\nlag_metres = 0.05"))
    assert keys(server) == ["init", *EPISODE, *EPISODE]
    assert (result["successes"], result["aborted"]) == (3, 1)
    assert all(path.read_bytes() == content for path, content in kept.items())


def test_a_camera_that_is_frozen_from_the_start_allows_no_step():
    with stand_in(fault="frozen-camera") as server, pytest.raises(CtxrlError, match="frozen"):
        on_arm(server)
    assert keys(server) == ["init", "reset"]


@pytest.mark.parametrize(("bad", "after"), [(np.nan, 0), (np.inf, 2)])
def test_an_action_that_is_not_finite_never_reaches_the_arm(bad, after, monkeypatch):
    acting(monkeypatch, lambda: [0, 0, 0, 0, 0, 0, bad if len(steps(server)) >= after else 1])
    with stand_in() as server:
        for _ in range(2):
            with pytest.raises(CtxrlError, match="not finite"):
                on_arm(server)
    assert len(steps(server)) == after
    assert outcomes() == [(0, "aborted", after), (0, "aborted", 0)]


def test_a_policy_that_hesitates_does_not_act_on_its_old_picture(monkeypatch):
    delays = iter([0.6, 0, 0.6])  # The first is its warm-up.
    acting(monkeypatch, lambda: [time.sleep(next(delays)) or 0] * 7)
    with stand_in() as server, pytest.raises(CtxrlError, match="stale"):
        on_arm(server, arm=arm_file(timing="[timing]\nstale = 0.5"))
    assert (len(steps(server)), outcomes()) == (1, [(0, "aborted", 1)])


@pytest.mark.parametrize(
    ("stop", "status"),
    [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGHUP, 129), (signal.SIGKILL, -9)],
)
def test_a_signal_stops_all_commands(stop, status):
    class Signalling(StandIn):
        def answer(self, request):
            reply = super().answer(request)
            if len(steps(self)) == 6:  # While the client waits for the reply.
                process.send_signal(stop)
                return None
            return reply

    with stand_in(kind=Signalling) as server:
        options = f"--task {server.url} --prompt reach --policy random --arm {arm_file()} --out run"
        command = [*CTXRL, "collect", *options.split(), "--reset-cmd", "true", "--label-cmd", "echo failure"]
        with subprocess.Popen(
            command, stderr=subprocess.PIPE, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)
        ) as process:
            assert b"Traceback" not in process.stderr.read()
        assert process.returncode == status
        with link.Link(server.url).held():  # The lock went with it.
            assert keys(server) == ["init", *EPISODE, *EPISODE[:3]]
    assert outcomes() == [(0, "failure", 4), (1, "aborted", 2)][: 1 if stop == signal.SIGKILL else 2]


def test_ctrl_c_waits_for_an_episode_that_is_being_written(monkeypatch):
    sync = os.fsync
    with stand_in() as server, pytest.raises(KeyboardInterrupt):

        def interrupted(file):
            if server.commands:
                signal.raise_signal(signal.SIGINT)
            sync(file)

        monkeypatch.setattr(os, "fsync", interrupted)
        on_arm(server)
    assert (keys(server), outcomes()) == (["init", *EPISODE], [(0, "unknown", 4)])


@pytest.mark.parametrize("writes", range(2, 5))
def test_a_full_disk_spares_every_acknowledged_episode(writes, monkeypatch):
    write, left = Path.write_bytes, iter(range(writes, -99, -1))

    def filling(path, content):
        if next(left) <= 0:
            write(path, content[: len(content) // 2])
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    with stand_in() as server:
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(Path, "write_bytes", filling)
            on_arm(server, episodes=3)
        # Each episode is written twice: first without its label.
        assert [outcome for _, outcome, _ in outcomes()] == ["success"] * (writes // 2) + ["unknown"] * (
            writes % 2
        )
        assert keys(server) == ["init", *EPISODE * (writes // 2 + 1)]
        on_arm(server, episodes=3)
    assert outcomes() == [(index, "success", 4) for index in range(3)]


def test_wild_actions_stay_within_the_limits_and_are_stored_as_executed(monkeypatch):
    acting(monkeypatch, lambda: [1e9, -50, -3, 0, 0, 80, 7])
    limits = "[limits]\nlow = [0.2, -0.05, 0.1]\nhigh = [0.35, 0.1, 0.18]\nturn_radians = 0.4"
    with stand_in() as server:
        on_arm(server, episodes=1, arm=arm_file(limits))
    moved = [[0.03, -0.03, -0.03, 0, 0, 0.15, 0], [0.02, -0.02, -0.02, 0, 0, 0.15, 0], [0] * 7, [0] * 7]
    np.testing.assert_allclose(steps(server), moved, atol=1e-12)
    np.testing.assert_allclose(read_episodes("run")[0]["actions"][1], [2 / 3, -2 / 3, -2 / 3, 0, 0, 1, 1])


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.lists(st.floats(-1e6, 1e6), min_size=7, max_size=7), max_size=30))
def test_no_sequence_of_actions_leaves_the_workspace(actions):
    limits = Limits(low=(0.25, -0.05, 0.1), high=(0.35, 0.05, 0.18), turn_radians=0.3)
    position, turn = np.array([0.3, 0, 0.15]), Rotation.identity()
    guard = Guard(limits, np.array([*position, 0, 0, 0, 1]))
    for action in actions:
        guard.advance(command := guard.limit(np.array(action)))
        position, turn = position + command[:3], Rotation.from_euler("xyz", command[3:6]) * turn
        assert (np.abs(command[:6]) <= [0.03] * 3 + [0.15] * 3).all() and command[6] in (0, 1)
        np.testing.assert_allclose(position, position.clip(limits.low, limits.high), atol=1e-12)
        assert turn.magnitude() <= 0.3 + 1e-12


def test_two_runs_cannot_share_an_arm_by_any_of_its_names():
    with stand_in() as server, link.Link(server.url.replace("127.0.0.1", "localhost")).held():
        for dry_run in (False, True):
            with pytest.raises(BusyError, match="another run is using"):
                on_arm(server, dry_run=dry_run)
    assert not server.commands


def test_no_worker_may_drive_an_arm():
    with stand_in() as server:
        with pytest.raises(UsageError, match="one worker"):
            on_arm(server, workers=2)
        with pytest.raises(UsageError, match="real arm"):
            make_env(resolve_tasks([server.url])[0], View())
    assert not server.commands


def test_a_dry_run_shows_actions_and_touches_nothing(caplog, monkeypatch):
    acting(monkeypatch, lambda: [0.5, 9, 0, 0, 0, 0, 1])
    with stand_in() as server, caplog.at_level("INFO"), pytest.raises(NoResult):
        on_arm(server, dry_run=True, reset_cmd="touch ran")
    assert caplog.text.count("+0.0150  +0.0300  +0.0000  +0.0000  +0.0000  +0.0000   closed") == 4
    assert not server.commands and [path.name for path in Path().iterdir()] == ["arm.toml"]


def test_only_a_stand_in_is_driven_faster_than_5_hz():
    class Real(StandIn):
        def answer(self, request):
            return {key: value for key, value in super().answer(request).items() if key != wire.SPEED}

    with stand_in(kind=Real) as server:
        on_arm(server, episodes=1, arm=arm_file(max_steps=6))
    times = [command["time"] for command in server.commands if "action" in command]
    assert 0.19 < np.median(np.diff(times)) < 0.3


def test_a_server_that_is_gone_or_drives_no_arm_is_named(monkeypatch):
    class TestMode(StandIn):
        def answer(self, request):
            reply = super().answer(request)
            return reply | {"act": {"status": 3}, "obs": {"state": {}}}.get(request["type"], {})

    with stand_in(kind=TestMode) as server, pytest.raises(UsageError, match="state is empty"):
        on_arm(server)
    assert keys(server) == ["init"]

    class Mute(StandIn):
        def answer(self, request):
            return None

    monkeypatch.setattr(link, "HANDSHAKE_SECONDS", 0.1)
    with stand_in(kind=Mute) as server, pytest.raises(BusyError, match="is its server running"):
        on_arm(server, out="other")


def test_a_forbidden_pickle_is_refused_without_running():
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(Path("made").absolute()),)

    class Hostile(StandIn):
        def answer(self, request):
            return super().answer(request) | ({"status": MakesFolder()} if len(steps(self)) == 2 else {})

    with stand_in(kind=Hostile) as server, pytest.raises(CtxrlError, match=r"posix\.mkdir, which is refused"):
        on_arm(server)
    assert not Path("made").exists()
    assert (len(steps(server)), outcomes()) == (2, [(0, "aborted", 2)])


def test_messages_are_in_the_server_s_dialect():
    arrays = {
        "state": np.arange(7.0),
        "image": np.arange(12, dtype=">f4").reshape(3, 4).T,
        "one": np.int64(1),
    }
    for module in (b"numpy._core", b"numpy.core"):  # As NumPy 2 and NumPy 1 write them.
        content = pickle.dumps(arrays, 3).replace(b"numpy._core", module)
        np.testing.assert_equal(wire.unpack(lz4.frame.compress(content)), arrays)
    for content in (pickle.dumps({"state": np.array([None])}, 4), pickle.dumps([1]), b"\x80\x04}", b""):
        with pytest.raises(wire.BadMessageError):
            wire.unpack(lz4.frame.compress(content))

    sent = lz4.frame.decompress(wire.pack({"payload": {"action": np.arange(7.0)}}))
    assert b"core" not in sent and max(opcode.proto for opcode, _, _ in pickletools.genops(sent)) == 4
    assert pickle.loads(sent)["payload"]["action"].shape == (7,)


def test_with_no_settings_the_gripper_stays_above_the_table(monkeypatch):
    acting(monkeypatch, lambda: [0, 0, -1, 0, 0, 0, -1])
    with stand_in() as server:
        on_arm(server, episodes=1, arm=arm_file(max_steps=10))
    assert steps(server)[:, 2].sum() == pytest.approx(-0.15)  # From the start's height down to 0.


@pytest.mark.parametrize("fault", ["overload", "silent-camera"])
def test_a_server_that_rebuilds_the_robot_is_noticed_and_gets_no_further_step(fault):
    with stand_in(fault=fault, fault_after=2) as server, pytest.raises(CtxrlError, match="stand clear"):
        on_arm(server, episodes=2, arm=arm_file(timing="[timing]\nreply = 1\nstale = 10"))
    assert keys(server).index("rebuild") == len(keys(server)) - 1
    assert [outcome for _, outcome, _ in outcomes()] == ["aborted"]


def test_finetuning_an_arm_keeps_to_its_budget():
    with stand_in() as server:
        on_arm(server, FinetuneOptions, steps=12, algo="residual", arm=arm_file(max_steps=12))
    assert len(steps(server)) == 12


def test_a_residual_leaves_an_action_past_1_alone_if_the_arm_allows_it(monkeypatch):
    acting(monkeypatch, lambda: [0, 2.5, 0, 0, 0, 0, -1])
    arm = arm_file("[actions]\nmetres = 0.01")
    with stand_in() as server:
        on_arm(
            server, FinetuneOptions, steps=8, algo="residual", opening_episodes=1, round_episodes=1, arm=arm
        )
    np.testing.assert_allclose(steps(server)[:, 1], [0.025] * 8, atol=0.003)


def test_a_floor_below_the_table_is_inherited_only_if_somebody_chose_it():
    for recorded, inherited in ((-0.1, 0), (-0.05, -0.05)):
        tables = WidowX("widowx://127.0.0.1").configure(None, {"limits": {"low": [0.1, -0.15, recorded]}})
        assert tables["limits"]["low"] == [0.1, -0.15, inherited]
