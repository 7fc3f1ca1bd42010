"""Few shapes, each with its own input buffers and, on a GPU, its own CUDA graph."""

from collections.abc import Callable, Hashable, Sequence

import torch

from ctxrl.core.tensors import Tensors

BATCH_BUCKETS = (1, 2, 4, 6, 8, 12, 16, 32, 64)
LENGTH_BUCKETS = (16, 32, 64, 128, 208)
WARM_UPS = 2

Function = Callable[[Tensors], Tensors]


def bucket(size: int, buckets: Sequence[int]) -> int:
    return next((found for found in buckets if found >= size), size)


class Replayer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._recorded: dict[Hashable, tuple[Tensors, Callable[[], Tensors]]] = {}
        # Graphs can share memory because one runs at a time, and its outputs are copied out at once.
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def __len__(self) -> int:
        return len(self._recorded)

    def __call__(self, name: Hashable, function: Function, inputs: Tensors) -> Tensors:
        """Only the first `function` under a name and shapes is kept, so it may read nothing but
        `inputs` and tensors that change in place."""
        key = name, *((label, tensor.shape) for label, tensor in inputs.items())
        if key not in self._recorded:
            buffers = {label: tensor.clone() for label, tensor in inputs.items()}
            self._recorded[key] = buffers, self._record(lambda: function(buffers))
        buffers, replay = self._recorded[key]
        for label, tensor in inputs.items():
            buffers[label].copy_(tensor)
        return {label: tensor.clone() for label, tensor in replay().items()}

    def _record(self, run: Callable[[], Tensors]) -> Callable[[], Tensors]:
        if self._device.type != "cuda":
            return run
        with torch.cuda.device(self._device):
            stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                for _ in range(WARM_UPS):  # Compilation and workspace allocation must not be recorded.
                    run()
            torch.cuda.synchronize()
            with torch.cuda.graph(graph, pool=self._pool, stream=stream):
                outputs = run()

        def replay() -> Tensors:
            with torch.cuda.device(self._device):
                graph.replay()
            return outputs

        return replay
