"""CUDA graphs: launching the expert's kernels one by one takes longer than running them."""

from collections.abc import Callable, Hashable

import torch

from ctxrl.core.nets.tensors import Tensors

Function = Callable[[Tensors], Tensors]


class Replayer:
    def __init__(self, device: torch.device, working_bytes: int) -> None:
        """`working_bytes` is about what a graph needs for its intermediate tensors."""
        self._device, self._working_bytes = device, working_bytes
        self._recorded: dict[Hashable, tuple[Tensors, Callable[[], Tensors]]] = {}
        if device.type == "cuda":
            # Graphs can share memory because one runs at a time, and its outputs are copied out at once.
            # The allocator reuses a block only on the stream that freed it, so they share that too.
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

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
            graph = torch.cuda.CUDAGraph()
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                run()  # Compilation and workspace allocation must not be recorded.
            # Other threads, such as a local VLM's, may use the GPU meanwhile.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                if not self._recorded:
                    # One block for all to divide. Otherwise each larger batch would add blocks of its own.
                    torch.empty(self._working_bytes, dtype=torch.uint8, device=self._device)
                outputs = run()

        def replay() -> Tensors:
            with torch.cuda.device(self._device):
                graph.replay()
            return outputs

        return replay
