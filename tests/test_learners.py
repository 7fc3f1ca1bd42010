import itertools
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from commands import ctxrl, ctxrl_json, read_episodes, refusal
from demo_files import episodes_of
from episodes import make_episode

from ctxrl.backends.policies import load_policy, load_saved
from ctxrl.backends.tasks import resolve_tasks
from ctxrl.backends.workers.local import LocalWorkers
from ctxrl.core.finetune.context import Context, PriorData
from ctxrl.core.finetune.loop import Finetuning
from ctxrl.core.finetune.reward import Reward
from ctxrl.core.methods.auto.loop import AutoFinetuning, choose_learner
from ctxrl.core.methods.registry import LEARNERS, REWARDS, FinetuneSettings
from ctxrl.core.methods.sac.replay import Replay
from ctxrl.core.methods.sac.settings import SacSettings
from ctxrl.core.methods.sac.steering import SteeredPolicy, Steering
from ctxrl.core.methods.sac.updates import Actor, QLearning, Sac, Transitions
from ctxrl.core.nets.observations import ObservationEncoder
from ctxrl.core.nets.tensors import load_tensors, save_tensors
from ctxrl.core.protocols import View
from ctxrl.core.rollout.engine import WorkerRollouts
from ctxrl.datasets.store import Store

CPU = torch.device("cpu")


def test_the_squashed_density_matches_torchs_own():
    noise = torch.randn(5, 2, generator=torch.Generator().manual_seed(0))
    action, log_density = Actor(3, 2)(torch.zeros(5, 3), noise)
    gaussian = torch.distributions.Normal(0.0, torch.tensor(-1.0).exp())
    squashed = torch.distributions.TransformedDistribution(gaussian, torch.distributions.TanhTransform())
    torch.testing.assert_close(log_density, squashed.log_prob(action).sum(dim=1))


def test_targets_take_the_lower_of_a_pair_stop_at_success_and_are_never_clamped():
    q = QLearning(5, SacSettings(critics=3, discount=0.9), CPU, compiled=False)
    q.targets.weights[-1].zero_()
    q.targets.biases[-1].copy_(torch.tensor([-2.0, -9.0, -4.0])[:, None, None])
    states, actions = torch.zeros(2, 3), torch.zeros(2, 2)
    batch = Transitions(states, actions, torch.tensor([-0.5, 1.2]), states, torch.tensor([1.0, 0.0]))
    assert q.target(batch, actions, torch.tensor([2, 0])).tolist() == pytest.approx([-0.5 + 0.9 * -4, 1.2])


@pytest.mark.parametrize("device", ["cpu", "cuda"][: 1 + torch.cuda.is_available()])
def test_the_compiled_update_gives_the_eager_ones_networks(device):
    ends = []
    for compiled in (False, True):
        torch.manual_seed(0)
        sac = Sac(
            Actor(3, 2, 16, 1), 3, SacSettings(sac_width=16, sac_depth=1), torch.device(device), compiled
        )
        generator = torch.Generator().manual_seed(0)
        for _ in range(8):
            batch = Transitions(*(torch.rand(32, *shape).to(device) for shape in ([3], [2], [], [3], [])))
            sac.update_critics(batch, generator)
            sac.update_actor(batch.state, generator)
        ends.append([network.state_dict() for network in (sac.actor, sac.q.critics, sac.q.targets)])
    torch.testing.assert_close(*ends, atol=1e-5, rtol=1e-4)


class Position(Reward):
    scale = 0.0

    def bonus(self, rows):
        return self.scale * rows[:, 0]


def test_replay_works_rewards_out_when_drawn_and_a_timeout_bootstraps():
    reward = Position()
    replay, steps, decided = Replay(reward), torch.arange(5.0)[:, None], np.array([0, 2, 4])
    columns = {"state": steps[decided], "action": steps[decided]}
    numbers = torch.cat(
        [
            replay.add(make_episode(steps, success=success), decided, steps, **columns)
            for success in (False, True)
        ]
    )
    drawn = replay.transitions(numbers)
    assert drawn.next_state.flatten().tolist()[:4] == [2, 4, 2, 4]
    assert (drawn.continues.tolist(), drawn.reward.tolist()) == ([1, 1, 1, 1, 0], [-1, -1, -1, -1, 0])
    reward.scale = 0.1  # The decisions span steps 0 and 1, 2 and 3, and 4.
    assert replay.transitions(numbers).reward.tolist() == pytest.approx([-0.95, -0.75, -0.95, -0.75, 0.4])


def test_untrained_steering_is_the_base_policy(toy_base):
    base, episode = load_policy(str(toy_base), [], "cpu"), Store(toy_base.parent / "store").summaries()[0]
    episode = Store(toy_base.parent / "store").read(episode)
    steered = SteeredPolicy(
        base, Steering(ObservationEncoder.fitted([episode], None), base.noise_shape, 1.5), View()
    )
    rows = range(len(episode.obs_steps))
    ours, theirs = (
        policy.act(episode.obs, ["close the box" for _ in rows], [np.random.default_rng(row) for row in rows])
        for policy in (steered, base)
    )
    assert np.abs(ours["actions"] - theirs["actions"]).mean() < 0.02 * theirs["actions"].std()


def test_auto_steers_only_a_policy_that_responds_to_its_noise(toy_base, caplog):
    base, store = load_policy(str(toy_base), [], "cpu"), Store(toy_base.parent / "store")
    episodes = [store.read(summary) for summary in store.summaries()]
    assert choose_learner(base, episodes, 0) == "dsrl"
    decode = base.decode
    base.decode = lambda obs, prompts, noise: decode(obs, prompts, 0.01 * noise)
    assert choose_learner(base, episodes, 0) == "residual"
    done = ctxrl("finetune", toy_base, "--steps", 1, "--updates-per-decision", 0.01)
    assert re.search(r"choosing dsrl: noise moves this policy's actions by \d+%", done.stderr)


@pytest.fixture(scope="module")
def workers():
    with LocalWorkers(1) as workers:
        yield workers


class Clock:
    def progress(self, instruction, frames):
        return frames[1:].mean(axis=(1, 2, 3)) / 40


@pytest.mark.parametrize("algo", LEARNERS)
def test_every_learner_runs_with_every_reward_and_each_reward_matters(algo, toy_base, workers, tmp_path):
    tasks, store = resolve_tasks(["toy/plain"]), Store(toy_base.parent / "store")
    shown = [store.read(summary) for summary in store.summaries()[:2]]
    shown[1].summary = replace(shown[1].summary, outcome="failure")
    identities, openings = set(), []
    quick = {
        "round_episodes": 3,
        "updates_per_decision": 0.2,
        "best_of": 2,
        "clone_updates": 5,
        "reclone": False,
    }
    rewards = ("svm", "gail") if algo == "best-of-n" else REWARDS
    for reward in rewards:
        settings = FinetuneSettings(algo=algo, reward=reward, iterations=1 + (algo == "auto"), **quick)
        folder, base = tmp_path / reward, load_policy(str(toy_base), tasks, "cpu")
        rollouts = WorkerRollouts(workers, Store(folder), View())
        run = (AutoFinetuning if algo == "auto" else Finetuning)(
            context=Context(settings, base, tasks, View(), CPU, PriorData(shown), judge=Clock()),
            rollouts=rollouts,
            learner_name=algo,
            learner_type=LEARNERS[algo].load(),
            reward_type=REWARDS[reward].load(),
            seed=0,
            directory=folder,
        )
        policy, results = run.run()
        assert (results["discriminator_updates"] > 0) == (reward != "outcome")
        policy.save(folder / "policy")
        assert load_saved(folder / "policy", "cpu").identity == policy.identity
        identities.add(policy.identity)
        openings.append(read_episodes(folder)[:3])
    assert len(identities) == len(rewards)
    for first, second in itertools.pairwise(openings):  # A baseline differs in its bonus alone.
        np.testing.assert_equal(first, second)


@pytest.mark.parametrize(
    "options",
    [("dsrl",), ("dsrl-na",), ("dsrl", "--extraction", "discriminator"), ("best-of-n", "--best-of", 8)],
    ids=lambda options: "-".join(map(str, options)),
)
def test_a_flow_policy_that_misses_improves(toy_base, options):
    before = ctxrl_json("eval", toy_base)["success_rate"]
    tuned = ctxrl_json("finetune", toy_base, "--algo", *options, "--steps", 800)
    assert ctxrl_json("eval", tuned["path"])["success_rate"] > before + 0.1


def test_rlpd_learns_from_demonstrations_alone():
    ctxrl_json("collect", "--task", "toy/plain", "--policy", "toy:0", "--out", "demonstrations")
    tuned = ctxrl_json(
        "finetune",
        "demonstrations",
        "--algo",
        "rlpd",
        "--steps",
        1500,
        "--hold",
        2,
        "--updates-per-decision",
        1,
    )
    assert tuned["curve"][0]["success_rate"] < 0.3
    assert ctxrl_json("eval", tuned["path"])["success_rate"] > 0.9


def test_a_residual_saved_without_its_shape_encoder_or_view_still_loads(tmp_path):
    tuned = ctxrl_json(
        "finetune",
        "--task",
        "toy/plain",
        "--policy",
        "toy:0.3",
        "--algo",
        "residual",
        "--no-keep-skills",
        "--steps",
        1,
        "--out",
        "old",
    )
    path = tmp_path / "old/policy/residual.safetensors"
    tensors, notes = load_tensors(path)
    del notes["width"], notes["depth"], notes["situation"]["encoder"]
    save_tensors(path, tensors, notes)
    path.with_name("policy.json").write_text('{"family": "residual"}')
    assert load_policy("old", [], "cpu").identity == tuned["policy"]


def test_a_missing_ability_is_named_before_any_rollout(tmp_path):
    toy = ("finetune", "--task", "toy/plain", "--out", "run", "--algo")
    assert "starting noise" in refusal(*toy, "dsrl", "--policy", "toy:0")
    assert "demonstrations" in refusal(*toy, "rlpd")
    assert "--reward svm" in refusal(*toy, "best-of-n", "--policy", "toy:0", "--reward", "outcome")
    assert not (tmp_path / "run").exists()


def test_steering_starts_afresh_when_cloning_changes_what_its_noise_does(toy_base):
    played = ctxrl_json("collect", "--policy", toy_base, "--episodes", 5)["path"]
    episodes, base = episodes_of(played), load_policy(str(toy_base), [], "cpu")
    tasks, settings = resolve_tasks(["toy/plain"]), FinetuneSettings(updates_per_decision=0.2)
    learner = LEARNERS["dsrl"].load()(
        Context(settings, base, tasks, View(), CPU, episodes=episodes), Reward()
    )
    untrained = learner.policy(exploring=False).identity.partition("+")[2]

    def updates():
        for episode in episodes:
            learner.remember(episode, own=False)
        return learner.learn(torch.Generator()).get("sac_updates")

    assert updates() and not learner.policy(exploring=False).identity.endswith(untrained)
    base.trainable_parameters()[0].detach().add_(1)
    learner.base_changed()
    assert not updates() and learner.policy(exploring=False).identity.endswith(untrained)
