import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch._dynamo  # noqa: F401 (it imports triton, which crashes once a test has rendered)
from commands import MUG_TASK, ctxrl_json

from ctxrl.datasets.store import Store

PLUGIN = str(Path(__file__).parent / "plugin")
sys.path.append(PLUGIN)
os.environ["OMP_WAIT_POLICY"] = (
    "PASSIVE"  # The program sets it too, but forked ones have loaded torch by then.
)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), PLUGIN]))
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / ".state"))  # Which policy files are trusted.


@pytest.fixture(scope="session")
def demonstrations(tmp_path_factory):
    out = tmp_path_factory.mktemp("artifacts") / "demonstrations"
    ctxrl_json(
        "collect", "--task", MUG_TASK, "--policy", "scripted", "--episodes", 4, "--workers", 1, "--out", out
    )
    return out


@pytest.fixture(scope="session")
def base_policy(demonstrations):
    out = demonstrations.parent / "base"
    ctxrl_json("pretrain", demonstrations, "--updates", 100, "--out", out)
    return out


@pytest.fixture(scope="session")
def toy_base(tmp_path_factory):
    """A flow policy that misses the toy's goal about half the time. Its noise decides by how much."""
    folder = tmp_path_factory.mktemp("toy")
    store = Store(folder / "store")
    ctxrl_json(
        "collect", "--task", "toy/plain", "--policy", "toy:0.24", "--episodes", 20, "--out", folder / "store"
    )
    for summary in store.summaries():  # Failures are cloned too.
        store.add(replace(store.read(summary), summary=replace(summary, outcome="success")))
    ctxrl_json("pretrain", folder / "store", "--updates", 200, "--out", folder / "base")
    return folder / "base"
