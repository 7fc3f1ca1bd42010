import pytest
from commands import MUG_TASK, ctxrl_json


@pytest.fixture(scope="session")
def demonstrations(tmp_path_factory):
    out = tmp_path_factory.mktemp("artifacts") / "demonstrations"
    ctxrl_json("collect", "--task", MUG_TASK, "--policy", "scripted", "--episodes", 4, "--workers", 1, "--out", out)
    return out


@pytest.fixture(scope="session")
def base_policy(demonstrations):
    out = demonstrations.parent / "base"
    ctxrl_json("pretrain", demonstrations, "--updates", 100, "--out", out)
    return out
