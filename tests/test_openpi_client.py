"""`openpi://` against a server that behaves as a stock one does."""

import socket
import time

import numpy as np
import pytest
import tiny_pi05 as tiny
from serving import stock_server
from tiny_pi05 import PROMPTS

from ctxrl.backends.policies import load_policy, load_saved
from ctxrl.core.errors import BusyError, CtxrlError, UsageError
from ctxrl.core.protocols import NoisePolicy

OBS = tiny.observations(len(PROMPTS)) | {"object": np.zeros((len(PROMPTS), 3))}


def act(spec):
    return load_policy(spec, [], "cpu").act(OBS, PROMPTS, tiny.rngs(len(PROMPTS)))["actions"]


def test_it_sends_what_openpi_s_example_sends_and_offers_no_noise(tmp_path):
    with stock_server() as (url, requests):
        actions = act(url)
        assert len(requests) == len(PROMPTS)
        for row, request in enumerate(requests):
            expected = tiny.openpi_request(OBS, row)
            assert request.pop("prompt") == PROMPTS[row]
            assert request.keys() == expected.keys()
            for key, values in expected.items():
                np.testing.assert_allclose(request[key], values, atol=1e-9)
            np.testing.assert_allclose(actions[row, -1], 0.4 * expected["observation/state"][:7])

        load_policy(f"{url}?replan=8", [], "cpu").save(tmp_path)
        policy = load_saved(tmp_path, "cpu")
        assert not isinstance(policy, NoisePolicy)
        assert policy.act(OBS, PROMPTS, tiny.rngs(len(PROMPTS)))["actions"].shape == (len(PROMPTS), 8, 7)
        with pytest.raises(UsageError, match="only 10 actions"):
            act(f"{url}?replan=11")


def test_a_lost_connection_is_retried_without_mixing_up_rows():
    with (
        stock_server() as (steady, _),
        stock_server(lambda connection, number: number == 3) as (flaky, requests),
    ):
        assert np.array_equal(act(flaky), act(steady))
    assert len(requests) == 3 + len(PROMPTS)


def test_retries_are_bounded():
    with socket.socket() as reserved:  # Bound, and never listening.
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(BusyError, match="in 2 tries"):
            act(f"openpi://127.0.0.1:{reserved.getsockname()[1]}?retries=1")
    with (
        stock_server(lambda connection, number: time.sleep(0.6)) as (url, _),
        pytest.raises(BusyError, match="timed out"),
    ):
        act(f"{url}?retries=0&timeout=0.3")


def test_a_server_s_traceback_becomes_its_last_line():
    def fail(connection, number):
        connection.send(
            "Traceback (most recent call last):\n  File x\nKeyError: 'observation/joint_position'\n"
        )
        return True

    with (
        stock_server(fail) as (url, requests),
        pytest.raises(CtxrlError, match=r"failed: KeyError: .*position'$"),
    ):
        act(url)
    assert len(requests) == 1


@pytest.mark.parametrize("address", ["", "127.0.0.1:port", "127.0.0.1:99999", "me:secret@127.0.0.1:1"])
def test_a_bad_address_is_refused_without_being_repeated(address):
    with pytest.raises(
        UsageError, match=r"^name a server as openpi://HOST:PORT; its key goes in OPENPI_API_KEY$"
    ):
        act(f"openpi://{address}")
