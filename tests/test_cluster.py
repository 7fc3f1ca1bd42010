import functools
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import forked
import pytest
import torch
from commands import assert_same_episodes, ctxrl_json, read_episodes, refusal

from ctxrl.core.nets.tensors import load_tensors

ISOLATED = ["unshare", "--map-root-user", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
COLLECT = ("collect", "--task", "toy/slow", "--policy", "toy:0.25", "--episodes", "30", "--json")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_ray_gives_the_local_episodes_and_survives_losing_a_node():
    if not (find_spec("ray") and shutil.which("unshare") and shutil.which("ip")):
        pytest.skip("needs Ray, unshare and ip")
    if subprocess.run([*ISOLATED, "ip", "link", "set", "lo", "up"], capture_output=True).returncode:
        pytest.skip("Ray is only started in a network namespace, and none can be made here")
    with tempfile.TemporaryDirectory() as home:  # pytest's are too long for Ray's sockets.
        script = [sys.executable, Path(__file__).with_name("two_nodes.py"), home, "run", *COLLECT]
        done = subprocess.run([*ISOLATED, *script], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0 and "Ray lost a worker or its node" in done.stderr, done.stderr
    assert json.loads(done.stdout)["errors"] == 0
    assert_same_episodes(read_episodes("run"), read_episodes(ctxrl_json(*COLLECT)["path"]))


def test_a_bad_or_absent_cluster_is_named_before_anything_is_written():
    assert "HOST:PORT" in refusal(*COLLECT, "--ray", "local")
    if find_spec("ray"):
        assert "ray start" in refusal(*COLLECT, "--ray", f"127.0.0.1:{free_port()}", status=75)
    assert not list(Path().iterdir())


def become_rank(rank, port):
    """The variables that torchrun sets."""
    os.environ.update(TORCHELASTIC_RUN_ID="test", WORLD_SIZE="2", RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")


def on_two_ranks(first, second):
    port = free_port()
    with forked.started(second, prepare=functools.partial(become_rank, 1, port)) as (_, helper):
        return forked.run(first, timeout=120, prepare=functools.partial(become_rank, 0, port)), helper(60)


def test_two_ranks_give_the_update_of_one(toy_base):
    command = [
        "finetune",
        toy_base,
        "--algo",
        "ppo",
        "--reward",
        "outcome",
        "--iterations",
        1,
        "--workers",
        1,
    ]
    command += ["--epochs", 2, "--ppo-batch", 33, "--device", "cpu"]
    ctxrl_json(*command, "--out", "one")
    leader, helper = on_two_ranks(*[[*command, "--out", "two"]] * 2)
    assert (leader.returncode, helper.returncode, helper.stdout) == (0, 0, ""), (leader, helper)

    def flat(path, ending=""):
        tensors = load_tensors(Path(path))[0]
        return torch.cat([tensors[name].flatten() for name in sorted(tensors) if name.endswith(ending)])

    base, one, two = (
        flat(f"{at}/model.safetensors")
        for at in (toy_base / "policy", "one/policy/tuned", "two/policy/tuned")
    )
    assert 0 < (two - one).norm() < 1e-3 * (one - base).norm()  # Not 0: the sums are taken in another order.
    # Adam's steps hide a gradient's scale, but its moments do not.
    one, two = (flat(f"{run}/learner.safetensors", "/exp_avg") for run in ("one", "two"))
    assert (two - one).norm() < 1e-3 * one.norm()


def test_ranks_stop_together_when_one_cannot_go_on(toy_base):
    command = ["finetune", "--algo", "ppo", "--task", "toy/plain", "--policy"]
    for done in on_two_ranks([*command, toy_base], [*command, "toy:0"]):
        assert done.returncode == 2 and "different policies" in done.stderr
    Path("taken").write_text("")
    leader, helper = on_two_ranks(*[[*command, toy_base, "--out", "taken"]] * 2)
    assert (leader.returncode, helper.returncode) == (2, 1) and "lost touch" in helper.stderr
    alone = forked.run(["finetune", toy_base], prepare=functools.partial(become_rank, 0, free_port()))
    assert alone.returncode == 2 and "only PPO" in alone.stderr
