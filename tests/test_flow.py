import numpy as np
import pytest
import torch

from ctxrl.core.nets import flow


def sampled(sde, velocity, rows, shape):
    drawn = sde.draw([np.random.default_rng(row) for row in rows], shape)
    return sde.sample(velocity, **{name: torch.from_numpy(values) for name, values in drawn.items()})


def curved(x, time):
    return torch.sin(3 * x) + time[:, None, None]


def test_deviations_are_those_worked_out_for_five_steps():
    x = torch.zeros(5, 1, 1)
    _, deviation = flow.Sde(5, 0.3, (1, 1)).gaussian(x, x, torch.arange(5))
    assert deviation.flatten().tolist() == pytest.approx([0.300, 0.268, 0.164, 0.110, 0.067], abs=5e-4)


def test_log_probability_counts_only_what_reaches_the_robot():
    # t = Δ = ½ and a = 1 give σ = 1. With x = 1 and v = 2, the mean is 1 − ½·(2 + 2) = −1 and the
    # variance ½, so x′ = 0 has log-density −1 − ½·log π = −1.57236, in each of 2 × 3 coordinates.
    end = torch.full((1, 4, 5), 99.0)
    end[:, :2, :3] = 0
    transition = {"sde_step": torch.tensor([1]), "sde_from": torch.ones(1, 4, 5), "sde_to": end}
    log_prob = flow.Sde(2, 1.0, (2, 3)).log_prob(lambda x, time: 2 * x, transition)
    assert log_prob.item() == pytest.approx(6 * -1.57236, abs=1e-4)


def test_a_recorded_transition_scores_as_recorded_and_leads_to_the_actions():
    sde = flow.Sde(4, 0.5, (2, 3))
    actions, record = sampled(sde, curved, range(400), (4, 3))
    assert torch.equal(sde.log_prob(curved, record), record["log_prob"])
    last = record["sde_step"] == 3
    assert torch.equal(actions[last], record["sde_to"][last])
    assert all(70 < count < 130 for count in record["sde_step"].bincount())


def test_a_row_depends_on_its_own_generator_alone():
    sde = flow.Sde(4, 0.5, (2, 3))
    torch.testing.assert_close(
        sampled(sde, curved, range(8), (4, 3))[0][5:6], sampled(sde, curved, [5], (4, 3))[0]
    )


def test_without_noise_it_is_the_euler_sampler():
    noise = torch.from_numpy(flow.draw_noise([np.random.default_rng(row) for row in range(8)], (4, 3)))
    actions, _ = sampled(flow.Sde(4, 0.0, (2, 3)), curved, range(8), (4, 3))
    torch.testing.assert_close(actions, flow.integrate(curved, noise, 4))


def test_the_stochastic_step_keeps_the_distribution_of_actions():
    def toward_gaussian(x, time):  # The exact velocity for actions from N(0, ½²).
        t = time[:, None, None]
        return x * (t - (1 - t) / 4) / (t**2 + (1 - t) ** 2 / 4)

    actions, _ = sampled(flow.Sde(100, 1.0, (1, 1)), toward_gaussian, range(500), (10, 10))
    assert actions.std().item() == pytest.approx(0.5, abs=0.012)
