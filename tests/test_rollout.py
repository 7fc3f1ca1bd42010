import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from commands import CTXRL, MUG_TASK, assert_same_episodes, ctxrl, ctxrl_json, read_episodes, refusal
from faults import alive, descendants, wait_until
from hypothesis import given, settings
from hypothesis import strategies as st

from ctxrl.backends.tasks import resolve_tasks
from ctxrl.core.episode import Plan
from ctxrl.core.rollout.engine import _batches


def toy(command, *arguments, task="toy/plain", policy="toy:0.2"):
    return [command, "--task", task, "--policy", policy, *map(str, arguments)]


def test_libero_episodes_are_the_same_at_one_and_three_workers(base_policy):
    stores = [
        ctxrl_json(
            "collect", "--policy", base_policy, "--task", MUG_TASK, "--episodes", 5, "--workers", workers
        )
        for workers in (1, 3)
    ]
    assert_same_episodes(*(read_episodes(store["path"]) for store in stores))


def test_an_episode_does_not_depend_on_its_neighbours():
    among = ctxrl_json(*toy("collect", "--task", "toy/other", "--episodes", 12, "--workers", 3))
    alone = ctxrl_json(*toy("collect", "--episodes", 5, "--workers", 1))
    episodes = [episode for episode in read_episodes(among["path"]) if episode["task"] == "toy/plain"]
    assert {episode["outcome"] for episode in episodes} == {"success", "failure"}
    assert_same_episodes(episodes[:5], read_episodes(alone["path"]))
    other_seed = read_episodes(ctxrl_json(*toy("collect", "--episodes", 1, "--seed", 1))["path"])
    assert not np.array_equal(other_seed[0]["init_state"], episodes[0]["init_state"])


def test_each_official_start_is_used_once_whatever_the_policy_and_reuse_is_announced():
    for policy, out in (("toy:0", "quick"), ("toy:5", "never")):
        done = ctxrl(*toy("eval", "--episodes", 51, "--workers", 3, "--out", out, policy=policy))
        assert "only 50 official start states" in done.stderr
        assert [episode["official_start"] for episode in read_episodes(out)] == [*range(50), 0]


def test_observations_precede_their_actions_inside_chunks_too():
    (episode,) = read_episodes(ctxrl_json(*toy("collect", "--episodes", 1, policy="toy:5"))["path"])
    np.testing.assert_array_equal(episode["obs/robot_clock"][:, 0], episode["obs_steps"])
    np.testing.assert_array_equal(episode["states"][:, 0], np.arange(40))
    np.testing.assert_allclose(np.diff(episode["states"][:, 1:], axis=0), 0.1 * episode["actions"][:-1])
    np.testing.assert_array_equal(episode["decisions/steps"], np.arange(0, 40, 4))


@pytest.mark.parametrize(("task", "reason"), [("toy/raises", "the toy broke"), ("toy/dies", "worker died")])
def test_a_crashed_episode_is_an_error_and_not_a_failure(task, reason):
    done = ctxrl(*toy("eval", "--episodes", 4, "--out", "run", "--json", task=task, policy="toy:0"))
    assert done.returncode == 1 and reason in done.stderr and "Traceback" not in done.stderr
    assert (
        '"success_rate": 1.0' in done.stdout
        and '"episodes": 3, "start_states": 3, "errors": 1' in done.stdout
    )
    assert [episode["outcome"] for episode in read_episodes("run")] == [
        "success",
        "error",
        "success",
        "success",
    ]


@pytest.mark.parametrize("task", ["toy/dies-once", "toy/hangs-once"])
def test_a_killed_or_hung_workers_episode_is_run_again(monkeypatch, task):
    monkeypatch.setenv("TOY_MARK", str(Path("mark").absolute()))
    retried = ctxrl_json(*toy("eval", "--episodes", 3, "--worker-timeout", 4, task=task))
    assert Path("mark").exists()
    undisturbed = ctxrl_json(*toy("eval", "--episodes", 3, task=task))
    assert_same_episodes(read_episodes(retried["path"]), read_episodes(undisturbed["path"]))


def test_actions_that_are_not_finite_never_reach_the_robot():
    done = ctxrl(*toy("collect", "--episodes", 1, "--out", "run", policy="toy:nan"))
    assert done.returncode == 1 and "not finite" in done.stderr
    assert "no successes among 0 episodes" in refusal("train-disc", "run")


@pytest.mark.parametrize(
    ("stop", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_a_stopped_run_leaves_no_workers_and_resumes(stop, status):
    arguments = toy("collect", "--episodes", 14, "--workers", 2, task="toy/slow", policy="toy:5")
    with subprocess.Popen([*CTXRL, *arguments, "--out", "run"], stderr=subprocess.PIPE, text=True) as process:
        while len(list(Path("run").glob("episodes/*.h5"))) < 2:
            assert process.poll() is None
            time.sleep(0.01)
        children = descendants(process.pid)
        process.send_signal(stop)
        assert (process.wait(), process.stderr.read()) == (status, "") and len(children) >= 2
    wait_until(lambda: not any(map(alive, children)))

    kept = {path: path.stat().st_mtime_ns for path in Path("run").glob("episodes/*.h5")}
    ctxrl_json(*arguments, "--out", "run")
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    assert_same_episodes(read_episodes("run"), read_episodes(ctxrl_json(*arguments)["path"]))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=20), st.integers(1, 8))
def test_every_request_is_served_once_and_always_in_its_own_row(indices, size):
    (task,) = resolve_tasks(["toy/plain"])
    plans = {worker: Plan(task, index, 0, "") for worker, index in enumerate(indices)}
    placed = [(worker, row) for batch in _batches(plans, size) for row, worker in batch.items()]
    assert sorted(worker for worker, _ in placed) == list(plans)
    assert all(_batches({worker: plans[worker]}, size) == [{row: worker}] for worker, row in placed)
