"""ctxrl's forward pass against plain transformers, with three cameras and full padding."""

import numpy as np
import pytest
import tiny_pi05 as tiny
import torch
from PIL import Image
from tiny_pi05 import PROMPTS

from ctxrl.backends.openpi_keys import fit
from ctxrl.backends.policies import load_policy
from ctxrl.backends.policies.pi05 import compiler
from ctxrl.core.protocols import CloningBatch

OBS = tiny.observations(len(PROMPTS))
LEROBOT = {"quantile": False, "smooth": False}
PI0 = {"family": "pi0", "quantile": False}


@pytest.mark.parametrize(
    ("name", "layout", "options", "horizon", "executed", "formats"),
    [
        ("pi05_libero_pytorch", "openpi", "", 10, 5, {}),
        ("RLinf-Pi05-LIBERO-SFT", "rlinf_sft", "", 10, 5, {"steps": 5}),
        ("global_step_40", "rlinf_rl", "?preset=rlinf_pi05_libero&stats={}&steps=3", 10, 5, {"steps": 3}),
        ("mine", "lerobot", "", 50, 10, LEROBOT | {"state_in_prompt": True}),
        ("mine", "openpi", "?preset=pi05_base&horizon=20&replan=8", 20, 8, {"state_in_prompt": True}),
        ("pi0_libero", "openpi", "", 50, 5, PI0 | {"relative": True}),
        ("RLinf-Pi0-LIBERO-Long-SFT", "rlinf_sft", "", 50, 5, PI0 | {"relative": True, "steps": 4}),
        ("mine", "lerobot", "", 50, 10, PI0 | LEROBOT),
    ],
)
def test_actions_match_from_each_layout(tmp_path, name, layout, options, horizon, executed, formats):
    folder = tiny.write(tmp_path / name, layout, formats.get("family", "pi05"))
    statistics = tiny.write(tmp_path / "sft", "rlinf_sft")
    policy = load_policy(f"pi05:{folder}{options.format(statistics)}", [], "cpu")
    noise = tiny.noise(len(PROMPTS), horizon)
    expected = tiny.plain_actions(OBS, PROMPTS, noise, **formats)
    np.testing.assert_allclose(policy.plan(OBS, PROMPTS, noise), expected, atol=1e-4, rtol=0)
    np.testing.assert_allclose(policy.decode(OBS, PROMPTS, noise), expected[:, :executed], atol=1e-4, rtol=0)


def test_the_reference_would_notice_a_wrong_input():
    noise = tiny.noise(len(PROMPTS))
    right = tiny.plain_actions(OBS, PROMPTS, noise)
    mirrored = OBS | {"agentview_image": OBS["agentview_image"][:, :, ::-1]}
    for wrong in (
        tiny.plain_actions(mirrored, PROMPTS, noise),
        tiny.plain_actions(OBS, PROMPTS[::-1], noise),
    ):
        assert np.abs(wrong - right).max(axis=(1, 2)).min() > 1e-2


@pytest.mark.parametrize(("height", "width"), [(256, 256), (224, 224), (128, 128), (480, 640)])
def test_frames_are_resized_to_the_very_pixels_of_pil(height, width):
    frame = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    expected, rows = Image.new("RGB", (224, 224)), 224 * height // width
    expected.paste(Image.fromarray(frame).resize((224, rows), Image.BILINEAR), (0, (224 - rows) // 2))
    assert np.array_equal(
        fit(torch.from_numpy(frame), 224, mirror=False, like_pil=True).movedim(0, -1), expected
    )


@pytest.mark.parametrize(("family", "train"), [("pi05", "expert"), ("pi05", "full"), ("pi0", "full")])
def test_cloning_loss_and_gradients_match(tmp_path, family, train):
    folder = tiny.write(tmp_path / f"{family}_libero", family=family)
    policy = load_policy(f"pi05:{folder}?train={train}", [], "cpu")
    actions = np.random.default_rng(2).uniform(-1, 1, (len(PROMPTS), policy.horizon, 7))
    loss = policy.cloning_loss(CloningBatch(OBS, PROMPTS, actions), torch.Generator().manual_seed(3))
    loss.backward()

    known, generator = tiny.STATISTICS["actions"], torch.Generator().manual_seed(3)
    scores = (actions - known["q01"]) / (known["q99"] - known["q01"] + 1e-6) * 2 - 1
    if family == "pi0":
        for row in range(len(PROMPTS)):
            actions[row, :, :6] -= tiny.openpi_request(OBS, row)["observation/state"][:6]
        scores = (actions - known["mean"]) / (known["std"] + 1e-6)
    targets = torch.nn.functional.pad(torch.tensor(scores).float(), (0, 25))
    noise = torch.randn(targets.shape, generator=generator)
    time = torch.rand(len(PROMPTS), generator=generator) ** (1 / 1.5)
    plain = tiny.model(family, policy.horizon)
    plain.zero_grad()
    inputs = tiny.plain_inputs(OBS, PROMPTS, family, quantile=family == "pi05")
    expected = plain(noise=noise, timestep=time, actions=targets, **inputs).loss
    expected.backward()

    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    trained = policy.engine.network.trainable
    assert any(name.startswith("model.vlm.") for name in trained) == (train == "full")
    for name, weight in trained.items():
        gradients = [
            torch.zeros_like(weight) if found.grad is None else found.grad
            for found in (weight, plain.get_parameter(name))
        ]
        gradients[1][0] *= "embed_tokens" not in name  # transformers never trains the padding's row.
        gradients[0][0] *= "embed_tokens" not in name
        torch.testing.assert_close(*gradients, atol=2e-5, rtol=1e-3, msg=name)


def test_the_tuned_path_matches_and_reuses_its_buffers(tmp_path, monkeypatch):
    monkeypatch.setenv("CTXRL_TUNED", "1")
    monkeypatch.setattr(compiler, "SETTINGS", {"backend": "aot_eager"})  # Traced, without a minute of C++.
    policy = load_policy(f"pi05:{tiny.write(tmp_path / 'pi05_libero')}", [], "cpu")
    for seed, prompts in enumerate([PROMPTS[:3], PROMPTS * 5, PROMPTS[1:]]):
        obs, noise = tiny.observations(len(prompts), seed), tiny.noise(len(prompts))
        expected = tiny.plain_actions(obs, prompts, noise)
        np.testing.assert_allclose(policy.plan(obs, prompts, noise), expected, atol=1e-4, rtol=0)
    assert len(policy.engine.replayer) == 3  # For 3, 16 and 4 rows.

    optimizer = torch.optim.AdamW(policy.trainable_parameters(), 1e-3, fused=True)
    for _ in range(2):  # The second rollout must see the first update.
        decided = policy.explore(obs, prompts, tiny.rngs(3), 0.5)
        log_probs, _ = policy.log_probs(obs, [prompts], decided, 0.5)
        np.testing.assert_allclose(log_probs[0].detach(), decided["log_prob"], atol=1e-4)
        log_probs.sum().backward()
        optimizer.step()
    assert np.abs(policy.plan(obs, prompts, noise) - expected).max() > 1e-2


def test_bfloat16_stays_close_and_trains_in_float32(tmp_path):
    policy = load_policy(f"pi05:{tiny.write(tmp_path / 'pi05_libero')}?dtype=bfloat16", [], "cpu")
    noise = tiny.noise(len(PROMPTS))
    before = policy.plan(OBS, PROMPTS, noise)
    assert 1e-4 < np.abs(before - tiny.plain_actions(OBS, PROMPTS, noise)).max() < 0.05
    policy.trainable_parameters()
    for name, weight in policy.engine.network.trainable.items():
        assert torch.equal(weight, tiny.model().get_parameter(name))
    decided = policy.explore(OBS, PROMPTS, tiny.rngs(len(PROMPTS)), 0.5)
    assert np.array_equal(policy.log_probs(OBS, [PROMPTS], decided, 0.5)[0][0].detach(), decided["log_prob"])
    assert np.array_equal(policy.plan(OBS, PROMPTS, noise), before)
