"""Time Pi0.5 on a GPU, at full size with random weights, beside plain transformers: python benchmarks/pi05.py

ctxrl's times include resizing, tokenising and transfers; the plain model's inputs are ready on the device.
"""

import argparse
import gc
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from pi05_models import (
    HORIZON,
    PROMPTS,
    ctxrl_policy,
    observations,
    plain_inputs,
    plain_model,
    random_weights,
)

from ctxrl.backends import gpus
from ctxrl.backends.devices import choose_device
from ctxrl.backends.openpi_keys import camera_frames, fit
from ctxrl.backends.tasks import resolve_tasks
from ctxrl.backends.workers.local import LocalWorkers
from ctxrl.core.evaluation import plan_episodes
from ctxrl.core.files import write_json
from ctxrl.core.nets import flow
from ctxrl.core.rollout.engine import WorkerRollouts
from ctxrl.datasets.store import Store

PARTS = ("plain", "actions", "updates", "evaluation")
CASES = {"batch_64_steps_5": (64, 5), "batch_1_steps_10": (1, 10)}
ROWS, CHECKED_ROWS, REPEATS = 64, 4, 5
EPOCHS, NOISE_LEVEL, RATE = 4, 0.5, 5e-6
WORKERS, EPISODES = 16, 64


class Benchmark:
    def __init__(self, device, out, samples):
        self.device, self.out, self.samples = device, out, samples
        self.weights, self.obs = random_weights(device), observations(ROWS)
        self.noise = np.random.default_rng(0).standard_normal((ROWS, HORIZON, 32), np.float32)
        self.exact = {}  # Actions from plain transformers in float32.
        self.results = json.loads(out.read_text()) if out.exists() else {}
        self.record(
            "machine",
            gpu=torch.cuda.get_device_name(device),
            cpus=len(os.sched_getaffinity(0)),
            torch=str(torch.__version__),
            transformers=transformers.__version__,
        )

    def plain(self):
        pixels = fit(torch.from_numpy(camera_frames(self.obs)).to(self.device), 224, True, True) / 127.5 - 1
        noise = torch.from_numpy(self.noise).to(self.device)

        def sampler(model, rows, steps, padded=True):
            inputs = plain_inputs(model, pixels[:rows].to(model.dtype), PROMPTS[0], padded)
            return lambda: model.sample_actions(noise=noise[:rows].to(model.dtype), num_steps=steps, **inputs)

        model = plain_model(self.weights, self.device, torch.float32)
        for case, (rows, steps) in CASES.items():
            self.exact[case] = sampler(model, min(rows, CHECKED_ROWS), steps)()[..., :7].cpu().numpy()
        model = plain_model(self.weights, self.device, torch.bfloat16)
        for case, (rows, steps) in CASES.items():
            self.record(
                case,
                plain_error=self.error(case, sampler(model, rows, steps)()[..., :7].float().cpu().numpy()),
                plain_ms=median_ms(sampler(model, rows, steps)),
                plain_trimmed_ms=median_ms(sampler(model, rows, steps, padded=False)),
            )

        inputs = [plain_inputs(model, pixels.bfloat16(), prompt, True) for prompt in PROMPTS]
        now = torch.full((ROWS,), 0.6, device=self.device)

        def backward(_):
            for each in inputs:
                model(noise=noise.bfloat16(), timestep=now, **each).logits.float().square().mean().backward()

        update = updater([weight for weight in model.parameters() if weight.requires_grad], backward)
        update(ROWS, epochs=1)
        self.record("update", plain_ms=milliseconds(lambda: update(ROWS)))

    def actions(self):
        for case, (rows, steps) in CASES.items():
            self.free()
            self.time_actions(case, ctxrl_policy(self.weights, self.device, steps), rows)

    def time_actions(self, case, policy, rows):
        def plan():
            return policy.plan(pick(self.obs, slice(rows)), PROMPTS[:1] * rows, self.noise[:rows])

        first = milliseconds(plan)
        self.record(case, first_call_ms=first, ctxrl_ms=median_ms(plan), peak_gb=self.peak())
        if self.exact:
            self.record(case, ctxrl_error=self.error(case, policy.recipe.actions.normalise(plan())))

    def updates(self):
        policy = ctxrl_policy(self.weights, self.device, steps=5)
        parameters = policy.trainable_parameters() + policy.value_parameters()

        def explore(rows):
            rngs = [np.random.default_rng(row) for row in rows]
            return policy.explore(pick(self.obs, rows), PROMPTS[:1] * len(rows), rngs, NOISE_LEVEL)

        decided = explore(np.arange(ROWS))
        for size in (ROWS, 16, 8, 4, 1):  # Recorded in batches of this size, and recomputed in one of 64.
            parts = [explore(rows) for rows in np.arange(ROWS).reshape(-1, size)]
            recorded = {key: np.concatenate([part[key] for part in parts]) for key in decided}
            again = policy.log_probs(self.obs, [PROMPTS[:1] * ROWS], recorded, NOISE_LEVEL)[0].detach()
            gaps = np.abs(again[0].cpu().numpy() - recorded["log_prob"])
            self.record("log_prob_gap", **{f"mean_{size}": gaps.mean(), f"largest_{size}": gaps.max()})

        def backward(samples):
            rows = samples % ROWS
            obs = pick(self.obs, rows)
            obs["agentview_image"][:, 0, 0, 0] = samples // ROWS  # So that no two samples share a prefix.
            transition = {key: decided[key][rows] for key in flow.TRANSITION}
            sets = [[prompt] * ROWS for prompt in PROMPTS]
            log_probs, value = policy.log_probs(obs, sets, transition, NOISE_LEVEL)
            (value.square().mean() - log_probs.mean()).backward()

        update = updater(parameters, backward)
        update(ROWS, epochs=1)
        for case, samples in {"update": ROWS, "large_update": self.samples}.items():
            policy.engine.cache.clear()
            taken = milliseconds(lambda samples=samples: update(samples))
            self.record(case, samples=samples, ctxrl_ms=taken, peak_gb=self.peak())

    def evaluation(self):
        """The loop of `ctxrl eval`, with its workers and store, once scenes and graphs are ready."""
        policy, tasks = ctxrl_policy(self.weights, self.device, steps=5), resolve_tasks(["libero_spatial/0"])
        for rows in range(1, WORKERS + 1):
            policy.plan(pick(self.obs, slice(rows)), [tasks[0].instruction] * rows, self.noise[:rows])
        plans, card = plan_episodes(tasks, WORKERS + EPISODES, 0, None, evaluation=True), self.card()
        watch = ["nvidia-smi", f"--id={card}", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
        free = gpus.memory()[card].free
        with tempfile.TemporaryDirectory() as folder, LocalWorkers(WORKERS) as workers:
            rollouts = WorkerRollouts(workers, Store(Path(folder)), policy.view)
            rollouts.run(plans[:WORKERS], policy)
            with subprocess.Popen([*watch, "--loop-ms=200"], stdout=subprocess.PIPE, text=True) as monitor:
                try:
                    started = time.perf_counter()
                    summaries = rollouts.run(plans[WORKERS:], policy)
                    seconds = time.perf_counter() - started
                finally:
                    monitor.terminate()
                busy = [int(word) / 100 for word in monitor.communicate()[0].split() if word.isdecimal()]
            self.record(
                "evaluation",
                observations_per_second=sum(-(-each.steps // policy.replan) for each in summaries) / seconds,
                gpu_busy=statistics.mean(busy),
                peak_gb=self.peak(),
                gb_per_renderer=(free - gpus.memory()[card].free) / WORKERS / 1e9,
            )

    def error(self, case, actions):
        """Relative to float32, in the Euclidean norm."""
        exact = self.exact[case]
        return np.linalg.norm(actions[: len(exact)] - exact) / np.linalg.norm(exact)

    def card(self):
        return gpus.visible()[self.device.index]

    def free(self):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    def peak(self):
        """All that torch's allocator held, graphs included. CUDA's context comes on top."""
        return torch.cuda.max_memory_reserved() / 1e9

    def record(self, case, **figures):
        for name, figure in figures.items():
            rounded = figure if isinstance(figure, str | int) else float(f"{figure:.4g}")
            self.results.setdefault(case, {})[name] = rounded
        print(case, {name: self.results[case][name] for name in figures}, flush=True)
        write_json(self.out, self.results)  # As it goes, so that a late failure loses nothing.


def updater(parameters, backward):
    """Each epoch accumulates gradients over passes of 64, then takes one step."""
    optimizer = torch.optim.AdamW(parameters, RATE, fused=True)

    def update(samples, epochs=EPOCHS):
        for epoch in range(epochs):
            for rows in np.random.default_rng(epoch).permutation(samples).reshape(-1, ROWS):
                backward(rows)
            optimizer.step()
            optimizer.zero_grad()

    return update


def milliseconds(run):
    torch.cuda.synchronize()
    started = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - started)


def median_ms(run):
    run()
    return statistics.median(milliseconds(run) for _ in range(REPEATS))


def pick(arrays, rows):
    return {key: values[rows] for key, values in arrays.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--samples", type=int, default=2048, help="In the large update: a multiple of 64.")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results/pi05.json")
    arguments = parser.parse_args()
    benchmark = Benchmark(choose_device("cuda"), arguments.out, arguments.samples)
    for part in arguments.parts:
        benchmark.free()
        getattr(benchmark, part)()


if __name__ == "__main__":
    main()
