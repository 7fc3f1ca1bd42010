"""Gradient steps of small networks, whose time goes mostly on launching operations."""

import shutil
from collections.abc import Callable, Iterable

import torch

WARM_UP_STEPS = 3
STEPS_THAT_REPAY_COMPILING = 30_000  # On a CPU, it takes 15 s and saves about a millisecond a step.


def worth_compiling(steps: float, device: torch.device) -> bool:
    return device.type == "cuda" or (steps >= STEPS_THAT_REPAY_COMPILING and bool(shutil.which("g++")))


class Trainer:
    """Adam on a loss of fixed-shape tensors. Compiled, a step is a CUDA graph, or fused kernels on a CPU."""

    def __init__(
        self,
        loss: Callable[..., torch.Tensor],
        parameters: Iterable[torch.nn.Parameter],
        rate: float,
        compiled: bool,
        after: Callable[[], None] = lambda: None,
    ) -> None:
        parameters = list(parameters)
        self._device, self._after = parameters[0].device, after
        self._graphed = compiled and self._device.type == "cuda"
        self._loss = torch.compile(loss, dynamic=False) if compiled and not self._graphed else loss
        self.optimizer: torch.optim.Optimizer = torch.optim.Adam(
            parameters, rate, fused=True, capturable=self._graphed
        )
        self._steps, self._inputs = 0, list[torch.Tensor]()

    def step(self, *tensors: torch.Tensor) -> None:
        self._steps += 1
        if not self._graphed or self._steps <= WARM_UP_STEPS:
            self._step(*(tensor.to(self._device) for tensor in tensors))
            return
        if not self._inputs:
            self._inputs = [torch.empty_like(tensor, device=self._device) for tensor in tensors]
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.device(self._device), torch.cuda.graph(self._graph):
                self._step(*self._inputs)
        for held, tensor in zip(self._inputs, tensors, strict=True):
            held.copy_(tensor, non_blocking=True)
        self._graph.replay()

    def _step(self, *tensors: torch.Tensor) -> None:
        self.optimizer.zero_grad()
        self._loss(*tensors).backward()
        self.optimizer.step()
        self._after()
