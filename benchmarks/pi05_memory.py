"""Count the full-size model's live tensors without a GPU: python benchmarks/pi05_memory.py

It runs the uncompiled code on the meta device, where tensors have sizes but no values. CUDA's context,
the allocator's slack and the graphs' private pool are not counted.
"""

import gc
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pi05_models import FULL_DEPTH, HORIZON, PROMPTS, ctxrl_policy, new_model, observations
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ctxrl.backends.policies.openpi.libero import camera_frames
from ctxrl.core.files import write_json

META, ROWS = torch.device("meta"), 64
PASSES = 4  # The cache is full after two, and from then on each pass of a batch of 2048 is alike.


class LiveBytes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.peak = 0

    def count(self, tensors: Any) -> None:
        for tensor in tree_leaves(tensors):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                storage = tensor.untyped_storage()
                if id(storage) not in self.sizes:
                    self.sizes[id(storage)] = storage.nbytes()
                    weakref.finalize(storage, self.sizes.pop, id(storage))
        self.peak = max(self.peak, sum(self.sizes.values()))

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        self.count(result)
        return result


def main() -> None:
    policy = ctxrl_policy(new_model(FULL_DEPTH, META).state_dict(), FULL_DEPTH, META, steps=5)
    engine, obs, live = policy.engine, observations(ROWS), LiveBytes()
    noise = np.zeros((ROWS, HORIZON, 32), np.float32)
    tokens = [policy.checkpoint.prompter.encode(PROMPTS[0], noise)] * ROWS
    live.count([list(engine.network.model.parameters()), policy.value_parameters(), engine.network.expert()])
    results = {"weights_gb": live.peak / 1e9}
    with live:
        engine.sample(camera_frames(obs), tokens, {"state": np.zeros((ROWS, 8)), "noise": noise})
        results["inference_batch_64_gb"] = live.peak / 1e9

        parameters = policy.trainable_parameters() + policy.value_parameters()
        # The originals stay in a checkpoint's file, but here they are tensors of the same device.
        policy.checkpoint.base.clear()
        gc.collect()
        adam_moments = [torch.zeros_like(parameter) for parameter in parameters * 2]
        transition = {"sde_step": np.zeros(ROWS, int), "sde_from": noise, "sde_to": noise}
        for _ in range(PASSES):
            obs["agentview_image"] += 1
            log_probs, value = policy.log_probs(obs, [[prompt] * ROWS for prompt in PROMPTS], transition, 0.5)
            (log_probs.mean() + value.mean()).backward()
        results |= {"expert_ppo_gb": live.peak / 1e9, "of_which_cache_gb": engine.cache.used / 1e9}
        del adam_moments
    results = {name: round(size, 2) for name, size in results.items()}
    print(results)
    write_json(Path(__file__).parent / "results/pi05_memory.json", results)


if __name__ == "__main__":
    main()
