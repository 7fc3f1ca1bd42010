import functools
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import faults
import forked
import pytest
from commands import ctxrl, ctxrl_json, read_episodes, refusal
from faults import alive, assert_resumes, descendants, stop_after, wait_until
from huggingface_hub.constants import HF_HOME

from ctxrl.core.utils import cpus
from ctxrl.datasets.artifact import Artifact

TOY = ("--task", "toy/plain", "--policy", "toy:0.25", "--workers", 1)
FINETUNE = ("finetune", *TOY, "--updates-per-decision", 0.02, "--round-episodes", 4)


@pytest.mark.parametrize(
    ("files", "variables", "expected"),
    [
        ({}, {}, 48),
        ({"slurm/job/cpu.max": "max 100000", "slurm/cpu.max": "250000 100000"}, {}, 3),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "400000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"}, {}, 4),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "-1\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"}, {}, 48),
        ({"cpu.max": "1000 100000"}, {}, 1),
        ({}, {"SLURM_CPUS_PER_TASK": "6", "SLURM_CPUS_ON_NODE": "12"}, 6),
        ({}, {"SLURM_CPUS_ON_NODE": "96", "SLURM_CPUS_PER_TASK": ""}, 48),
    ],
)
def test_the_job_has_the_least_of_affinity_quota_and_slurms_grant(monkeypatch, files, variables, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(48))
    monkeypatch.setattr(os, "environ", variables)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": "3:cpu,cpuacct:/docker/a\n0::/slurm/job\n"}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert cpus.granted_cpus(Path()) == expected


def test_one_granted_cpu_means_one_worker_and_one_thread(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"SLURM_CPUS_PER_TASK": "1"})
    with forked.started(["collect", "--task", "toy/slow", "--policy", "toy:5"]) as (process, _):
        wait_until(lambda: any(Path().glob("runs/*/episodes/*.h5")))
        programs = [Path(f"/proc/{pid}/cmdline").read_text() for pid in descendants(process.pid)]
    assert sum("workers.process" in program for program in programs) == 1
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    os.environ.pop("OMP_NUM_THREADS", None)
    cpus.limit_threads()
    assert os.environ["OMP_NUM_THREADS"] == "1"


def test_processes_and_open_files_follow_the_workers_and_not_the_episodes():
    def usage(episodes):
        wait_until(lambda: len(list(Path().glob("run/episodes/*.h5"))) >= episodes)
        family = [process.pid, *descendants(process.pid)]
        return family, sum(len(list(Path(f"/proc/{pid}/fd").iterdir())) for pid in family)

    command = ["eval", "toy:0", "--task", "toy/plain", "--episodes", 5000, "--workers", 2, "--out", "run"]
    with forked.started(command) as (process, _):
        (family, files), (later_family, later_files) = usage(50), usage(250)
    assert family == later_family and len(family) == 5  # Each worker has a guard.
    assert later_files <= files + 10  # A write may be under way, or a worker still importing.


def test_commands_need_no_home_input_or_display(monkeypatch, toy_base):
    Path("home").mkdir()
    kept = {name: value for name, value in os.environ.items() if name.startswith(("PATH", "PYTHON", "HF_"))}
    monkeypatch.setattr(os, "environ", kept | {"HOME": str(Path("home").absolute()), "HF_HOME": HF_HOME})
    for command in [
        ("collect", *TOY, "--out", "store"),
        ("pretrain", "store", "--policy", toy_base, "--updates", 2),
        ("search-prompts", *TOY, "--rounds", 1),
        ("train-disc", "store", "--updates", 2),
        (*FINETUNE, "--steps", 1),
        ("eval", *TOY, "--episodes", 2, "--out", "eval"),
        ("compare", "eval", "eval"),
        ("report", "eval", "--videos", 0),
        ("store", "info", "store"),
        ("store", "export", "store", "--out", "store.hdf5"),
        ("store", "import", "store.hdf5"),
        ("tasks", "toy/plain"),
    ]:
        done = forked.run([*command, "--json"], prepare=faults.close_input)
        assert done.returncode == 0 and json.loads(done.stdout), done
    assert "standard input is empty" in forked.run(["eval", "-"], prepare=faults.close_input).stderr


@pytest.mark.parametrize("prepare", [None, faults.break_locks])
def test_an_overlapping_run_exits_75_and_a_killed_one_frees_the_folder_even_without_locks(prepare):
    command = [
        "collect",
        "--task",
        "toy/slow",
        "--policy",
        "toy:5",
        "--workers",
        1,
        "--episodes",
        5,
        "--out",
        "run",
    ]
    with forked.started(command, prepare=prepare) as (first, _):
        wait_until(lambda: faults.stored("run"))
        os.kill(first.pid, signal.SIGSTOP)
        second = forked.run(
            [re.sub("^toy:.*", "toy:never-loaded", str(word)) for word in command], prepare=prepare
        )
    first.join()
    assert (second.returncode, second.stdout) == (75, "") and "another run" in second.stderr
    assert forked.run(command, prepare=prepare).returncode == 0
    assert [episode["episode"] for episode in read_episodes("run")] == [*range(5)]


def test_a_worker_that_is_stuck_in_c_dies_with_its_killed_parent(monkeypatch):
    monkeypatch.setenv("TOY_MARK", str(Path("mark").absolute()))
    with forked.started(["eval", "toy:0", "--task", "toy/hangs-once", "--workers", 1]) as (process, _):
        wait_until(Path("mark").exists)
        children = descendants(process.pid)
    assert children
    wait_until(lambda: not any(map(alive, children)), 10)


@pytest.mark.parametrize(
    "program",
    [
        "from ctxrl.backends.robots import hooks; hooks._run('', 'sleep 600 & touch mark; wait', {}, 2)",
        "from ctxrl.pipeline import demo; "
        "demo._run_command(demo.DemoOptions(), 'eval', 'toy:0', '--task=toy/hangs-once')",
    ],
    ids=["hook", "stage"],
)
def test_hooks_and_the_demos_stages_die_with_their_killed_parent(program):
    with subprocess.Popen([sys.executable, "-c", program], env=os.environ | {"TOY_MARK": "mark"}) as parent:
        wait_until(Path("mark").exists)
        children = descendants(parent.pid)
        parent.kill()
    assert len(children) >= 3
    wait_until(lambda: not any(map(alive, children)), 10)


def test_a_signal_that_lands_in_a_finaliser_still_stops_the_run():
    program = """
import os, time, weakref
from ctxrl.cli.process import prepare_process
prepare_process()
kept = weakref.ref(lambda: 0, lambda gone: [os.kill(os.getpid(), 15), time.sleep(1)])
time.sleep(20)"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (143, "")


@pytest.mark.parametrize(
    "command",
    [("search-prompts", *TOY, "--rounds", 3), (*FINETUNE, "--steps", 500)],
    ids=["search", "finetune"],
)
def test_kills_at_random_moments_lose_nothing(command):
    ctxrl("--version")  # The server is up before the clock starts.
    began = time.monotonic()
    whole = ctxrl_json(*command)
    seconds, rng = time.monotonic() - began, random.Random(0)
    for how in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL):
        stop_after(command, "broken", rng.uniform(0.4, 0.7) * seconds, how)
    Path("broken/episodes").mkdir(parents=True, exist_ok=True)
    Path(f"broken/episodes/.{'0' * 32}.tmp").write_text("torn")
    assert_resumes(command, "broken", whole)


def test_a_full_disk_is_named_in_one_line_and_the_run_resumes():
    command = (*FINETUNE, "--steps", 300)
    whole = ctxrl_json(*command)
    for size, file in ((1000, "manifest.json"), (5000, ".h5"), (100_000, "learner.safetensors")):
        done = forked.run([*command, "--out", "run"], prepare=functools.partial(faults.limit_file_size, size))
        assert (done.returncode, done.stdout) == (1, "") and "Traceback" not in done.stderr
        assert done.stderr.endswith(f"{file}'\n") and not any(Path("run").rglob("*.tmp"))
    assert_resumes(command, "run", whole)


def test_a_full_disk_under_the_curve_is_an_ordinary_error():
    from ctxrl.datasets.curves import CurveLog

    log, curve = CurveLog(Path()), [{"env_steps": 1}, {"env_steps": 2}]
    log.write(curve[:1])
    (events,) = Path("tensorboard").iterdir()
    events.unlink()
    events.symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"No space left.*tfevents"):
        log.write(curve)
    CurveLog(Path()).write(curve)
    assert [json.loads(line) for line in Path("curve.jsonl").read_text().splitlines()] == curve


def test_eval_follows_a_runs_checkpoints():
    tune = (*FINETUNE, "--checkpoints", 2, "--out", "run", "--steps")
    follow = ("eval", "run", "--checkpoints", "--episodes", 4, "--workers", 1, "--out", "history")
    first = ctxrl_json(*tune, 400)
    steps = [point["env_steps"] for point in first["curve"]]
    early = ctxrl_json(*follow)
    assert [point["env_steps"] for point in early["history"]] == [
        min(s for s in steps if s >= 200),
        steps[-1],
    ]
    assert read_episodes(f"history/{early['checkpoint']}")[0]["policy"] == first["policy"]

    lines = Path("history/history.jsonl").read_text()
    for checkpoint in Path("run/checkpoints").iterdir():  # They are not even loaded again.
        shutil.rmtree(checkpoint / "policy")
    ctxrl_json(*tune, steps[-1] + 1)
    later = ctxrl_json(*follow)
    assert later["history"][:2] == early["history"] and len(later["history"]) == 3
    assert Path("history/history.jsonl").read_text() == lines + json.dumps(later["history"][2]) + "\n"
    assert later["checkpoint"] in Path(ctxrl_json("report", "history")["path"]).read_text()

    assert later["success_rate"] < 1 and ctxrl(*follow, "--min-success", 1).returncode == 3
    assert "with seed 0, not 1" in refusal(*follow, "--seed", 1)
    shutil.rmtree("run/checkpoints")
    assert "holds no checkpoints" in refusal(*follow)
    with forked.started([*tune, 10**6]):
        wait_until(lambda: Artifact.open("run").manifest.results is None)
    shutil.rmtree("run/checkpoints", ignore_errors=True)
    assert "no checkpoint yet" in refusal(*follow, status=75)


def test_checkpoints_follow_iterations_and_leave_the_result_alone():
    command = (*FINETUNE, "--iterations", 4, "--checkpoints")
    saved, plain = ctxrl_json(*command, 2, "--out", "saved"), ctxrl_json(*command, 0, "--out", "plain")
    assert saved["policy"] == plain["policy"] and not Path("plain/checkpoints").exists()
    found = sorted(int(path.name) for path in Path("saved/checkpoints").iterdir())
    assert found == [saved["curve"][update]["env_steps"] for update in (2, 4)]


def test_min_success_exits_3_after_printing_the_result():
    command = ("eval", *TOY, "--episodes", 8, "--out", "run", "--json", "--min-success")
    missed = ctxrl(*command, 1)
    result = json.loads(missed.stdout)
    assert (missed.returncode, result["passed"]) == (3, False) and "below --min-success" in missed.stderr
    assert result["success_rate"] > 0 and ctxrl(*command, result["success_rate"]).returncode == 0
