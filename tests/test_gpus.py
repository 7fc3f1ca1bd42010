"""Choosing a card and rendering on it, on a made-up machine whose libraries number its cards differently."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest
import torch

from ctxrl.backends import gpus
from ctxrl.backends.devices import choose_device
from ctxrl.backends.sims import egl
from ctxrl.core.errors import BusyError, UsageError

A, B, C = (gpus.card_name(bytes([number] * 16)) for number in range(3))
GIB = 2**30


@pytest.fixture
def machine(monkeypatch):
    """CUDA sees C, then A. Returns a function that sets the GiB free of each card's 24."""
    variables = {key: value for key, value in os.environ.items() if not key.startswith(("MUJOCO", "CUDA"))}
    monkeypatch.setattr(os, "environ", variables | {"MUJOCO_GL": "egl"})
    monkeypatch.setattr(gpus, "_claimed", None)
    monkeypatch.setattr(gpus, "visible", lambda: [C, A])
    monkeypatch.setattr(egl, "identities", lambda: [B, None, A, gpus.SOFTWARE, C])

    def free(a, b, c):
        def memory(card):
            if not (gib := {A: a, B: b, C: c}[card]):
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return SimpleNamespace(free=gib * GIB, total=24 * GIB)

        monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", memory)

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", str)
    return free


def egl_device():
    egl.follow_claimed_card()
    return os.environ["MUJOCO_EGL_DEVICE_ID"]


@pytest.mark.parametrize(
    ("device", "cuda", "renders_on"), [("auto", 1, "2"), ("cuda", 1, "2"), ("cuda:0", 0, "4")]
)
def test_the_freest_visible_card_also_renders(machine, monkeypatch, device, cuda, renders_on):
    current = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    machine(a=20, b=24, c=15)
    assert [choose_device(device, 10 * GIB)] == current == [torch.device("cuda", cuda)]
    machine(a=8, b=24, c=12)  # The policy is loaded, and its card is no longer the freest.
    gpus.claim_for_renderers(device, 4)
    assert egl_device() == renders_on


@pytest.mark.parametrize(
    ("variables", "renders_on"),
    [({}, "4"), ({"CUDA_VISIBLE_DEVICES": ""}, "3"), ({"MUJOCO_EGL_DEVICE_ID": "0"}, "0")],
)
def test_a_policy_that_needs_no_gpu_renders_where_it_may(machine, variables, renders_on):
    machine(a=5, b=24, c=9)
    os.environ.update(variables)
    gpus.claim_for_renderers("cpu", 4)
    assert egl_device() == renders_on


def test_a_card_that_egl_lacks_is_reported(machine, monkeypatch, caplog):
    machine(a=5, b=24, c=9)
    monkeypatch.setattr(egl, "identities", lambda: [gpus.SOFTWARE])
    gpus.claim_for_renderers("auto", 1)
    assert egl_device() == "0"
    assert f"no device for {C}" in caplog.text


def test_no_room_means_try_later_and_too_small_a_card_does_not(machine):
    machine(a=3, b=24, c=2)
    with pytest.raises(BusyError, match=r"needs 10.0 GB.*3.2 GB, on cuda:1.*wait=SECONDS"):
        gpus.claim("auto", 10e9)
    with pytest.raises(UsageError, match="largest card"):
        gpus.claim("auto?wait=600", 30e9)
    with pytest.raises(UsageError, match="no device cuda:2"):
        gpus.claim("cuda:2", 0)
    assert gpus.claim("auto", 1e9) == 1
    with pytest.raises(BusyError):
        gpus.claim_more(10e9)


def test_a_stated_size_replaces_every_estimate(machine):
    machine(a=3, b=24, c=2)
    with pytest.raises(BusyError):
        gpus.claim("auto?gb=4", 1e9)
    assert gpus.claim("auto?gb=2.5", 30e9) == gpus.claim("auto?gb=2.5", 30e9) == 1


def test_a_card_that_does_not_report_its_memory_is_tried(machine):
    machine(a=1, b=1, c=None)
    assert gpus.claim("auto", 10e9) == 0


def test_waiting_ends_with_room_or_with_the_time(machine, monkeypatch):
    machine(a=3, b=24, c=2)
    with pytest.raises(BusyError):
        gpus.claim("auto?wait=0.05", 10e9)
    monkeypatch.setattr(gpus.time, "sleep", lambda seconds: machine(a=3, b=24, c=16))
    assert gpus.claim("auto?wait=600", 10e9) == 0


def test_a_large_model_does_not_drop_to_the_cpu_silently(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert choose_device("auto").type == "cpu"
    assert not caplog.text
    assert choose_device("auto", 10e9).type == "cpu"
    assert "runs on the CPU" in caplog.text
    with pytest.raises(UsageError, match="no device cuda"):
        choose_device("cuda")


@pytest.mark.parametrize(
    "device", ["gpu", "cuda:", "auto:1", "auto?wait=-1", "auto?hours=2", "auto?gb=1&gb=2"]
)
def test_a_bad_device_is_refused(device):
    with pytest.raises(ValueError, match="must be auto"):
        gpus.parse(device)


@pytest.mark.skipif(sys.platform != "linux", reason="EGL")
def test_robosuite_takes_the_real_device_whatever_cuda_may_see():
    """robosuite alone would read CUDA's 77 as an EGL number."""
    program = """
import os
from ctxrl.backends import gpus
from ctxrl.backends.sims import egl
from ctxrl.backends.sims.libero.libraries import import_simulator
import_simulator()
from robosuite.utils.binding_utils import GLContext
os.environ[gpus.RENDER_ON] = next(filter(None, egl.identities()))
egl.follow_claimed_card()
GLContext(16, 16, -1).make_current()
"""
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": "77"}
    done = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
