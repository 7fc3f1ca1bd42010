"""SAC updates a second, beside Stable-Baselines3's: python benchmarks/sac.py [cpu|cuda]

Needs `uv pip install stable-baselines3`. An update samples a batch from replay and trains the critics, the
actor and the temperature once each, in float32 on one thread.
"""

import statistics
import sys
import time

import gymnasium
import numpy as np
import torch
from common import save
from stable_baselines3 import SAC
from stable_baselines3.common.logger import Logger

from ctxrl.core.methods.sac.settings import SacSettings
from ctxrl.core.methods.sac.updates import Actor, Sac, Transitions
from ctxrl.core.utils.threads import coarse_products

STATE, ACTION, BATCH, REPLAY = 113, 7, 256, 10_000  # LIBERO's state.
NETWORKS = {"cpu": [(128, 2), (256, 2)], "cuda": [(128, 2), (256, 2), (1024, 3)]}
UPDATES, REPEATS = 40, 7


class Spaces(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-5, 5, (STATE,))
    action_space = gymnasium.spaces.Box(-1, 1, (ACTION,))


def theirs(settings, device):
    network = {"net_arch": [settings.sac_width] * settings.sac_depth, "n_critics": settings.critics}
    model = SAC("MlpPolicy", Spaces(), buffer_size=REPLAY, policy_kwargs=network, device=device)
    model.set_logger(Logger(None, []))
    replay, rng = model.replay_buffer, np.random.default_rng(0)
    for column in (replay.observations, replay.next_observations, replay.actions, replay.rewards):
        column[:] = rng.uniform(-1, 1, column.shape)
    replay.full = True
    return lambda: model.train(UPDATES, BATCH)


def ours(settings, device, compiled):
    actor = Actor(STATE, ACTION, settings.sac_width, settings.sac_depth)
    sac, generator = Sac(actor, STATE, settings, torch.device(device), compiled), torch.Generator()
    replay = [2 * torch.rand(REPLAY, *shape) - 1 for shape in ([STATE], [ACTION], [], [STATE], [])]

    @coarse_products()
    def train():
        for _ in range(UPDATES):
            rows = torch.randint(REPLAY, (BATCH,))
            batch = Transitions(*(column[rows].to(device) for column in replay))
            sac.update_critics(batch, generator)
            sac.update_actor(batch.state, generator)

    return train


def seconds(train, device):
    # A CPU's own time leaves out other jobs on the machine.
    clock = time.thread_time if device == "cpu" else time.perf_counter
    started = clock()
    train()
    if device == "cuda":
        torch.cuda.synchronize()
    return clock() - started


if __name__ == "__main__":
    device, results = sys.argv[1] if sys.argv[1:] else "cpu", []
    torch.set_num_threads(1)
    for width, depth in NETWORKS[device]:
        for critics in (2, 10):
            torch.compiler.reset()
            settings = SacSettings(critics=critics, sac_width=width, sac_depth=depth)
            trainers = {
                "sb3": theirs(settings, device),
                "eager": ours(settings, device, compiled=False),
                "compiled": ours(settings, device, compiled=True),
            }
            started = time.perf_counter()
            for train in trainers.values():
                train()
            result = {"width": width, "depth": depth, "critics": critics}
            result["warm_up_seconds"] = round(time.perf_counter() - started, 1)
            turns = [
                {name: seconds(train, device) for name, train in trainers.items()} for _ in range(REPEATS)
            ]
            result |= {
                name: round(UPDATES / statistics.median(turn[name] for turn in turns)) for name in trainers
            }
            print(result, flush=True)
            results.append(result)
    save(f"sac_{device}", results)
