"""Time Pi0.5 with random bfloat16 weights, beside plain transformers: python benchmarks/pi05.py

A GPU runs the full model. A CPU runs a ninth of its depth on smaller batches, and counts CPU time.
ctxrl's times include resizing, tokenising and transfers; the plain model's inputs are ready on the device.
"""

import argparse
import contextlib
import gc
import os
import platform
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from pi05_models import FULL_DEPTH, HORIZON, PROMPTS, ctxrl_policy, new_model, observations, plain_inputs

from ctxrl.backends.devices import choose_device
from ctxrl.backends.envs import resolve_tasks
from ctxrl.backends.policies.openpi.libero import camera_frames, fit
from ctxrl.backends.policies.pi05 import blocks
from ctxrl.backends.policies.pi05.policy import Pi05Policy
from ctxrl.backends.workers.local import LocalWorkers
from ctxrl.core import flow
from ctxrl.core.evaluation import plan_episodes
from ctxrl.core.files import write_json
from ctxrl.core.protocols import Arrays
from ctxrl.core.rollout import Rollouts
from ctxrl.core.tensors import Tensors
from ctxrl.datasets.store import Store

EPOCHS, NOISE_LEVEL, RATE = 4, 0.5, 5e-6
LAYER_BYTES, SUMMARY_BYTES = 2 * 544 * 256 * 2, 8200  # Of the longer prompt's prefix.


@dataclass(frozen=True)
class Scale:
    depth: int
    batch: int
    update: int  # Samples in the small update, and in each pass of the large one.
    large_update: int
    large_update_cache: int  # Prefixes, of which a sample has two. The default 2 GB holds about 200.
    repeats: int
    workers: int
    episodes: int


SCALES = {"cuda": Scale(FULL_DEPTH, 64, 64, 2048, 200, 5, 16, 96), "cpu": Scale(2, 4, 2, 6, 1, 3, 1, 1)}


class Benchmark:
    def __init__(self, device: torch.device, out: Path) -> None:
        self.device, self.out, self.scale, self.gpu = device, out, SCALES[device.type], device.type == "cuda"
        self.obs = observations(self.scale.large_update)
        self.noise = np.random.default_rng(0).standard_normal((self.scale.batch, HORIZON, 32), np.float32)
        self.cases = {"batch_5_steps": (self.scale.batch, 5), "single_10_steps": (1, 10)}
        self.updates = {"update": self.scale.update, "large_update": self.scale.large_update}
        self.expected: dict[str, np.ndarray] = {}
        self.results: dict[str, Any] = {
            "hardware": torch.cuda.get_device_name(device) if self.gpu else f"{platform.machine()} CPU",
            "clock": "wall" if self.gpu else "CPU time",
            "threads": torch.get_num_threads(),
            "versions": {"torch": str(torch.__version__), "transformers": transformers.__version__},
            "scale": asdict(self.scale),
        }

    def plain(self) -> Tensors:
        """Returns the weights that it started from."""
        model = new_model(self.scale.depth, self.device)
        weights = {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}
        parts = torch.from_numpy(camera_frames(self.obs)).split(64)
        pixels = torch.cat(
            [(fit(part.to(self.device), 224, True, True) / 127.5 - 1).bfloat16() for part in parts]
        )
        noise = torch.from_numpy(self.noise).to(self.device, torch.bfloat16)

        def sample(rows: int, steps: int, padded: bool) -> Callable[[], torch.Tensor]:
            inputs = plain_inputs(model, pixels[:rows], PROMPTS[0], padded)
            return lambda: model.sample_actions(noise=noise[:rows], num_steps=steps, **inputs)

        for case, (rows, steps) in self.cases.items():
            self.expected[case] = sample(rows, steps, True)()[..., :7].float().cpu().numpy()
            self.record(
                case,
                plain_ms=self.ms(sample(rows, steps, True)),
                plain_trimmed_ms=self.ms(sample(rows, steps, False)),
            )

        def backward(rows: np.ndarray) -> None:
            x, now = noise[: len(rows)], torch.full((len(rows),), 0.6, device=self.device)
            for prompt in PROMPTS:
                velocity = model(
                    noise=x, timestep=now, **plain_inputs(model, pixels[rows], prompt, True)
                ).logits
                velocity.float().square().mean().backward()

        trained = [weight for weight in model.parameters() if weight.requires_grad]
        self.time_updates("plain_ms", trained, backward, lambda: None)
        return weights

    def tuned(self, weights: Tensors) -> None:
        for case, (rows, steps) in self.cases.items():
            self.time_actions(case, self.policy(weights, steps), rows)
        policy = self.policy(weights, 5)
        sde, rngs = policy.engine.sde(NOISE_LEVEL), np.random.default_rng(0).spawn(self.scale.large_update)
        parameters = policy.trainable_parameters() + policy.value_parameters()
        decided = policy.explore(self.obs, PROMPTS[:1] * len(rngs), rngs, sde.noise_level)
        first = slice(self.scale.update)
        again = policy.log_probs(
            pick(self.obs, first), [PROMPTS[:1] * first.stop], pick(decided, first), NOISE_LEVEL
        )[0]
        self.record(
            "update",
            log_prob_gap=float(np.abs(again[0].detach().cpu().numpy() - decided["log_prob"][first]).max()),
        )
        del again

        def backward(rows: np.ndarray) -> None:
            sets = [[prompt] * len(rows) for prompt in PROMPTS]
            transition = {key: decided[key][rows] for key in flow.TRANSITION}
            log_probs, value = policy.log_probs(pick(self.obs, rows), sets, transition, NOISE_LEVEL)
            (value.square().mean() - log_probs.mean()).backward()

        for case, samples in self.updates.items():
            held = self.scale.large_update_cache if case == "large_update" else 2 * samples
            policy.engine.cache.capacity = held * (self.scale.depth * LAYER_BYTES + SUMMARY_BYTES)
            self.time_updates("ctxrl_ms", parameters, backward, policy.engine.cache.clear, only=case)

    def time_actions(self, case: str, policy: Pi05Policy, rows: int) -> None:
        def plan() -> np.ndarray:
            return policy.plan(pick(self.obs, slice(rows)), PROMPTS[:1] * rows, self.noise[:rows])

        gap = np.abs(policy.recipe.actions.normalise(plan()) - self.expected[case]).max()
        self.record(
            case,
            ctxrl_ms=self.ms(plan),
            gap=float(gap),
            largest=float(np.abs(self.expected[case]).max()),
            **self.peak(),
        )

    def time_updates(
        self,
        label: str,
        parameters: list[Any],
        backward: Callable[[np.ndarray], None],
        forget: Callable[[], None],
        only: str | None = None,
    ) -> None:
        optimizer = torch.optim.AdamW(parameters, RATE, fused=True)

        def update(samples: int, epochs: int = EPOCHS) -> None:
            forget()
            for epoch in range(epochs):
                for rows in np.random.default_rng(epoch).permutation(samples).reshape(-1, self.scale.update):
                    backward(rows)
                optimizer.step()
                optimizer.zero_grad()

        update(self.scale.update, epochs=1)
        for case, samples in self.updates.items():
            if only in (None, case):
                taken = self.once(lambda: update(samples))  # noqa: B023
                self.record(case, **{label: taken}, **(self.peak() if only else {}))

    def evaluation(self, weights: Tensors) -> None:
        """The loop of `ctxrl eval`, with its workers and store, once scenes and graphs are ready."""
        policy, tasks = self.policy(weights, 5), resolve_tasks(["libero_spatial/0"])
        for rows in range(1, self.scale.workers + 1):
            policy.plan(pick(self.obs, slice(rows)), [tasks[0].instruction] * rows, self.noise[:rows])
        plans = plan_episodes(tasks, self.scale.workers + self.scale.episodes, 0, None, evaluation=True)
        with tempfile.TemporaryDirectory() as folder, LocalWorkers(self.scale.workers) as workers:
            rollouts = Rollouts(workers, Store(Path(folder)), policy.view)
            rollouts.run(plans[: self.scale.workers], policy)
            with self.utilisation() as busy:
                started = time.perf_counter()
                summaries = rollouts.run(plans[self.scale.workers :], policy)
                seconds = time.perf_counter() - started
        looks = sum(-(-summary.steps // policy.replan) for summary in summaries)
        self.record(
            "eval",
            observations_per_wall_second=looks / seconds,
            gpu_busy=statistics.mean(busy) if busy else None,
        )

    @contextlib.contextmanager
    def utilisation(self) -> Iterator[list[float]]:
        samples: list[float] = []
        if not self.gpu:
            yield samples
            return
        card = f"--id=GPU-{torch.cuda.get_device_properties(self.device).uuid}"
        query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=200"]
        with subprocess.Popen(["nvidia-smi", card, *query], stdout=subprocess.PIPE, text=True) as monitor:
            try:
                yield samples
            finally:
                monitor.terminate()
            samples += [int(word) / 100 for word in monitor.communicate()[0].split() if word.isdecimal()]

    def policy(self, weights: Tensors, steps: int) -> Pi05Policy:
        gc.collect()
        if self.gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.device)
        return ctxrl_policy(weights, self.scale.depth, self.device, steps)

    def peak(self) -> dict[str, float]:
        return {"peak_gb": torch.cuda.max_memory_reserved(self.device) / 1e9} if self.gpu else {}

    def once(self, run: Callable[[], object]) -> float:
        def now() -> float:
            if self.gpu:
                torch.cuda.synchronize(self.device)
            return time.perf_counter() if self.gpu else time.process_time()

        started = now()
        run()
        return 1000 * (now() - started)

    def ms(self, run: Callable[[], object]) -> float:
        run()
        return statistics.median(self.once(run) for _ in range(self.scale.repeats))

    def record(self, case: str, **figures: float | None) -> None:
        row = self.results.setdefault(case, {})
        row |= {name: figure and round(figure, 4) for name, figure in figures.items()}
        if "ctxrl_ms" in row:
            row["speedup"] = round(row["plain_ms"] / row["ctxrl_ms"], 2)
        print(case, row, flush=True)
        write_json(self.out, self.results)  # As it goes, so that a late failure loses nothing.


def pick(arrays: Arrays, rows: slice | np.ndarray) -> Arrays:
    return {key: values[rows] for key, values in arrays.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--out", type=Path, help="By default, benchmarks/results/pi05_DEVICE.json.")
    arguments = parser.parse_args()
    device = choose_device(arguments.device)
    os.environ.setdefault("CTXRL_TUNED", "1")
    torch.manual_seed(0)
    benchmark = Benchmark(device, arguments.out or Path(__file__).parent / f"results/pi05_{device.type}.json")
    if benchmark.scale.depth < FULL_DEPTH:
        # Skipping the last layer saves an 18th of the real prefix, but would save half of this one.
        blocks.last_prefix_block = blocks.prefix_block
    weights = benchmark.plain()
    benchmark.tuned(weights)
    benchmark.evaluation(weights)


if __name__ == "__main__":
    main()
