import os
import sys
from pathlib import Path

import pytest
from commands import MUG_TASK, ctxrl_json

PLUGIN = str(Path(__file__).parent / "plugin")
sys.path.append(PLUGIN)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), PLUGIN]))


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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
