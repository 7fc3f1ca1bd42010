"""`ctxrl serve`, as a real process, with the real openpi client and with ctxrl's."""

import http.client
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny_pi05 as tiny
from commands import refusal
from serving import ctxrl_serve
from tiny_pi05 import PROMPTS
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from ctxrl.backends.policies import load_policy
from ctxrl.backends.policies.openpi import wire
from ctxrl.backends.policies.openpi.service import Service
from ctxrl.core.errors import CtxrlError, UsageError
from ctxrl.core.protocols import NoisePolicy

KEY, ROWS = "a-test-key", len(PROMPTS)
OBS, NOISE = tiny.observations(ROWS), tiny.noise(ROWS)


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return f"pi05:{tiny.write(tmp_path_factory.mktemp('served') / 'pi05_libero')}?prompt=state"


@pytest.fixture(scope="module")
def url(spec):
    with ctxrl_serve(spec, "--max-message-mb", "1", OPENPI_API_KEY=KEY) as address:
        yield address


def request(row):
    return tiny.openpi_request(OBS, row) | {"prompt": PROMPTS[row], "noise": NOISE[row]}


def opened(url, **options):
    headers = {"Authorization": f"Api-Key {KEY}"}
    return connect(url.replace("openpi", "ws"), additional_headers=headers, proxy=None, **options)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_real_openpi_clients_get_right_actions_in_shared_batches(url):
    real = pytest.importorskip("openpi_client.websocket_client_policy")
    expected, together = (
        tiny.plain_actions(OBS, PROMPTS, NOISE, state_in_prompt=True),
        threading.Barrier(ROWS),
    )

    def ask(row):
        client = real.WebsocketClientPolicy("127.0.0.1", int(url.rpartition(":")[2]), api_key=KEY)
        assert client.get_server_metadata()["ctxrl"]["noise_shape"] == [10, 32]
        mine = request(row)
        together.wait(30)
        replies = [client.infer(mine) for _ in range(3)]
        for reply in replies:
            np.testing.assert_allclose(reply["actions"], expected[row], atol=1e-4, rtol=0)
        del mine["noise"]
        assert not np.allclose(client.infer(mine)["actions"], client.infer(mine)["actions"], atol=1e-2)
        return max(reply["server_timing"]["batch"] for reply in replies)

    with ThreadPoolExecutor(ROWS) as pool:
        assert max(pool.map(ask, range(ROWS))) > 1


def test_ctxrl_s_client_acts_as_the_policy_does_locally(url, spec, monkeypatch):
    monkeypatch.setenv("OPENPI_API_KEY", KEY)
    remote, local = load_policy(url, [], "cpu"), load_policy(spec, [], "cpu")
    assert isinstance(remote, NoisePolicy)
    assert remote.identity == local.identity
    obs, prompts = tiny.observations(80, side=32), PROMPTS * 20  # More than one batch.
    np.testing.assert_allclose(
        *(each.act(obs, prompts, tiny.rngs(80))["actions"] for each in (remote, local)), atol=1e-5
    )
    with pytest.raises(UsageError, match="over the size limit"):
        remote.act(tiny.observations(1, side=512), ["go"], tiny.rngs(1))
    assert remote.act(OBS, PROMPTS, tiny.rngs(ROWS))["actions"].shape == (ROWS, 5, 7)


@pytest.mark.parametrize("key", ["", "wrong"])
def test_only_the_health_check_needs_no_key(url, monkeypatch, key):
    monkeypatch.setenv("OPENPI_API_KEY", key)
    with pytest.raises(UsageError, match="refuses the key; set OPENPI_API_KEY"):
        load_policy(url, [], "cpu")
    probe = http.client.HTTPConnection(url.removeprefix("openpi://"))
    probe.request("GET", "/healthz")
    assert probe.getresponse().status == 200


def test_web_pages_are_turned_away(url):
    with pytest.raises(InvalidStatus, match="403"), opened(url, origin="http://127.0.0.1"):
        pass


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"prompt": None}, "needs a prompt"),
        ({"prompt": "q" * 300}, "reads at most 200"),
        ({"observation/wrist_image": None}, "lacks observation/wrist_image"),
        ({"observation/image": np.zeros((224, 224, 4), np.uint8)}, "needs uint8 frames"),
        ({"observation/state": np.zeros(7)}, "must hold 8 numbers"),
        ({"observation/state": np.full(8, np.nan)}, "finite numbers"),
        ({"noise": np.zeros((10, 7))}, "noise must have the shape [10, 32]"),
        ({"noise": {b"__ndarray__": True, b"data": bytes(8), b"dtype": "|O", b"shape": [1]}}, "not accepted"),
    ],
)
def test_a_bad_request_gets_one_line_and_harms_no_neighbour(url, change, reason):
    with opened(url) as bad, opened(url) as good:
        for connection, message in ((bad, request(0) | change), (good, request(1))):
            connection.recv(10)
            connection.send(wire.pack(message))
        (line,) = bad.recv(10).splitlines()
        assert reason in line
        assert wire.unpack(good.recv(10))["actions"].shape == (10, 7)


def test_noise_is_refused_where_it_would_be_ignored():
    service = Service(load_policy("random", [], "cpu"), seed=0)
    with pytest.raises(UsageError, match="takes no noise"):
        service.parse(request(0))
    first, same, other = service.answer(
        [service.parse({"prompt": "", "seed": seed, "x": [1]}) for seed in (1, 1, 2)]
    )
    assert np.array_equal(first["actions"], same["actions"])
    assert not np.array_equal(first["actions"], other["actions"])


def test_a_port_in_use_means_try_later(url):
    assert "is in use" in refusal("serve", "random", "--port", url.rpartition(":")[2], status=75)


def test_a_policy_that_reads_the_scene_s_state_announces_it_and_gets_it(base_policy, monkeypatch):
    monkeypatch.delenv("OPENPI_API_KEY", raising=False)
    local = load_policy(str(base_policy), [], "cpu")
    obs = OBS | {"object": np.ones((ROWS, local.interface.state_sizes["object"]))}
    prompts = local.instructions[:1] * ROWS
    with ctxrl_serve(base_policy) as url:
        remote = load_policy(url, [], "cpu")
        assert (remote.view.obs, remote.instructions) == ("state", local.instructions)
        actions = [each.act(obs, prompts, tiny.rngs(ROWS))["actions"] for each in (remote, local)]
        np.testing.assert_allclose(*actions, atol=1e-5)
        with pytest.raises(CtxrlError, match="lacks object"):
            remote.act(OBS, prompts, tiny.rngs(ROWS))
