"""Log-probabilities, the prefix cache, and what a trained policy saves and exports."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import tiny_pi05 as tiny
import torch
from commands import refusal
from tiny_pi05 import PROMPTS

from ctxrl.backends.policies import load_policy, load_saved
from ctxrl.backends.policies.pi05 import compiler, engine
from ctxrl.backends.policies.pi05.checkpoint import Checkpoint
from ctxrl.backends.policies.pi05.policy import Pi05Policy
from ctxrl.core.errors import UsageError
from ctxrl.core.nets.flow import StochasticPolicy
from ctxrl.core.protocols import CloneablePolicy, CloningBatch, NoisePolicy

ROWS = len(PROMPTS)
OBS = tiny.observations(ROWS, side=64)
SETS = [PROMPTS, ["shut the door"] * ROWS]


@pytest.fixture
def folder(tmp_path):
    return tiny.write(tmp_path / "pi05_libero")


def load(folder, options=""):
    return load_policy(f"pi05:{folder}?{options}", [], "cpu")


def gradients(policy, decided):
    parameters = policy.trainable_parameters() + policy.value_parameters()
    log_probs, value = policy.log_probs(OBS, SETS, decided, 0.5)
    loss = (log_probs * torch.arange(1, 2 * ROWS + 1).view(2, -1)).mean() + value.square().mean()
    found = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in found])


def count_rows(policy, monkeypatch):
    counts, network = {"see": 0, "read": 0}, policy.engine.network
    for name in counts:

        def counted(rows, *arguments, name=name, original=getattr(network, name), **keywords):  # noqa: B008
            counts[name] += len(rows)
            return original(rows, *arguments, **keywords)

        monkeypatch.setattr(network, name, counted)
    return counts


def train(policy, updates):
    batch, losses = CloningBatch(OBS, PROMPTS, np.full((ROWS, policy.horizon, 7), 0.3)), []
    policy.learn_instructions(PROMPTS[:1])
    optimizer = torch.optim.Adam(policy.trainable_parameters(), 3e-3)
    for _ in range(updates):
        loss = policy.cloning_loss(batch, torch.Generator().manual_seed(0))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    ("family", "options"), [("pi05", ""), ("pi05", "train=full&prompt=state"), ("pi0", "")]
)
def test_log_probabilities_after_a_rollout_are_those_recorded(tmp_path, family, options):
    policy = load(tiny.write(tmp_path / f"{family}_libero", family=family), options)
    assert all(isinstance(policy, ability) for ability in (StochasticPolicy, NoisePolicy, CloneablePolicy))
    decided = policy.explore(OBS, PROMPTS, tiny.rngs(ROWS), 0.5)
    log_probs, value = (found.detach().numpy() for found in policy.log_probs(OBS, SETS, decided, 0.5))
    assert np.array_equal(log_probs[0], decided["log_prob"])
    assert np.array_equal(value, decided["value"])
    assert np.abs(log_probs[1] - log_probs[0]).min() > 1e-3

    last = {
        key: values[-1:] for key, values in (OBS | decided).items()
    }  # In another batch, only rounding differs.
    assert policy.log_probs(last, [PROMPTS[-1:]], last, 0.5)[0].item() == pytest.approx(
        last["log_prob"][0], abs=1e-4
    )


def test_gradients_match_with_and_without_the_cache(folder, monkeypatch):
    uncached, cached = load(folder, "cache_gb=0"), load(folder)
    decided = cached.explore(OBS, PROMPTS, tiny.rngs(ROWS), 0.5)
    counts = [count_rows(policy, monkeypatch) for policy in (uncached, cached)]
    for _ in range(3):
        expected = gradients(uncached, decided)
        assert torch.equal(gradients(cached, decided), expected)
    assert counts == [{"see": 3 * ROWS, "read": 6 * ROWS}, {"see": ROWS, "read": 2 * ROWS}]
    assert expected.abs().max() > 0.1

    cached.act(OBS, PROMPTS, tiny.rngs(ROWS))
    assert cached.engine.cache.used == 0


def test_a_cache_that_is_too_small_keeps_its_bound_and_still_helps(folder, monkeypatch):
    whole = load(folder)
    decided = whole.explore(OBS, PROMPTS, tiny.rngs(ROWS), 0.5)
    expected, room = gradients(whole, decided), whole.engine.cache.used * 0.7
    small = load(folder, f"cache_gb={room / 1e9}")
    gradients(small, decided)
    counts = count_rows(small, monkeypatch)
    torch.testing.assert_close(gradients(small, decided), expected, atol=1e-4, rtol=1e-3)
    assert 0 < small.engine.cache.used <= room
    assert 0 < counts["read"] < ROWS


@pytest.mark.parametrize("options", ["", "train=full"])
def test_rows_beyond_one_pass_give_the_same_results(folder, monkeypatch, options):
    policy, split = load(folder, options), load(folder, options)
    decided = policy.explore(OBS, PROMPTS, tiny.rngs(ROWS), 0.5)
    expected = gradients(policy, decided)
    for name, rows in {"PASS_ROWS": 3, "FULL_TRAINING_ROWS": 3, "PREFIX_ROWS": 2}.items():
        monkeypatch.setattr(engine, name, rows)
    np.testing.assert_allclose(
        split.explore(OBS, PROMPTS, tiny.rngs(ROWS), 0.5)["actions"], decided["actions"], atol=1e-5
    )
    torch.testing.assert_close(gradients(split, decided), expected, atol=1e-4, rtol=1e-3)


def test_nothing_that_a_graph_records_touches_the_host(folder, monkeypatch):
    """On the meta device, reading a value or mixing in a host tensor raises."""
    monkeypatch.setenv("CTXRL_TUNED", "1")
    monkeypatch.setattr(compiler, "compiled", lambda block: block)
    policy = Pi05Policy(Checkpoint.open(f"pi05:{folder}?steps=2"), torch.device("meta"))
    policy.trainable_parameters()
    arrays = policy.engine.sde(0.5).draw(tiny.rngs(3), policy.noise_shape) | {"state": np.zeros((3, 8))}
    outputs = policy.engine.sample(np.zeros((3, 2, 64, 64, 3), np.uint8), [(1, 2)] * 3, arrays, 0.5)
    assert {tensor.device.type for tensor in outputs.values()} == {"meta"}


@pytest.mark.parametrize("mode", ["expert", "full"])
def test_a_trained_policy_saves_only_what_changed(folder, tmp_path, mode):
    policy, noise = load(folder, f"train={mode}"), tiny.noise(ROWS)
    untrained, original = policy.identity, (folder / "model.safetensors").read_bytes()
    policy.trainable_parameters()
    assert policy.identity == untrained
    losses = train(policy, 15)
    assert losses[-1] < losses[0] / 2
    policy.value_parameters()[-1].data += 1
    policy.save(tmp_path / "saved")

    names = safetensors.torch.load_file(tmp_path / "saved/changed.safetensors")
    assert any(name.startswith("model.vlm.") for name in names) == (mode == "full")
    assert (folder / "model.safetensors").read_bytes() == original
    load_saved(tmp_path / "saved", "cpu").save(tmp_path / "again")
    loaded = load_saved(tmp_path / "again", "cpu")
    assert loaded.identity == policy.identity != untrained
    assert loaded.instructions == PROMPTS[:1]
    np.testing.assert_allclose(loaded.plan(OBS, PROMPTS, noise), policy.plan(OBS, PROMPTS, noise), atol=1e-6)
    values = [each.explore(OBS, PROMPTS, tiny.rngs(ROWS), 0.5)["value"] for each in (loaded, policy)]
    np.testing.assert_allclose(*values, atol=1e-6)


def test_a_saved_policy_refuses_another_base(folder, tmp_path):
    load(folder).save(tmp_path / "saved")
    shutil.rmtree(folder)
    with pytest.raises(UsageError, match=r"does not exist.*correct the spec"):
        load_saved(tmp_path / "saved", "cpu")
    tiny.write(folder)
    safetensors.torch.save_file(
        {name: 2 * tensor for name, tensor in tiny.openpi_weights().items()}, folder / "model.safetensors"
    )
    with pytest.raises(UsageError, match="no longer holds the weights"):
        load_saved(tmp_path / "saved", "cpu")


@pytest.mark.parametrize(("layout", "family"), [("lerobot", "pi05"), ("openpi", "pi0")])
def test_an_export_is_in_openpi_s_layout_and_acts_alike(tmp_path, layout, family):
    name = "mine" if layout == "lerobot" else f"{family}_libero"
    policy, out = load(tiny.write(tmp_path / name, layout, family)), tmp_path / "exported"
    train(policy, 2)
    policy.save(tmp_path / "saved")
    settings = Checkpoint.load(tmp_path / "saved").export(out)

    exported = safetensors.torch.load_file(out / "model.safetensors")
    assert {name: tensor.shape for name, tensor in exported.items()} == {
        name: tensor.shape for name, tensor in tiny.openpi_weights(family).items()
    }
    assert (settings["discrete_state_input"], settings["extra_delta_transform"]) == (
        family == "pi05",
        family == "pi0",
    )
    # openpi reads quantiles for Pi0.5 whatever the checkpoint used, so these must give mean ± deviation.
    written = json.loads((out / "assets/physical-intelligence/libero/norm_stats.json").read_text())[
        "norm_stats"
    ]
    known = tiny.STATISTICS["actions"]
    np.testing.assert_allclose(written["actions"]["q99"], known["mean"] + known["std"], atol=1e-5)
    np.testing.assert_allclose(written["actions"]["std"], known["std"], atol=1e-5)
    noise = tiny.noise(ROWS, 50)
    np.testing.assert_allclose(
        load(out).plan(OBS, PROMPTS, noise), policy.plan(OBS, PROMPTS, noise), atol=1e-6
    )
    assert "is not empty" in refusal("export", f"pi05:{out}", "--out", out)
