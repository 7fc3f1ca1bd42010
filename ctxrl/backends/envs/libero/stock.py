"""Stepping and resetting by robosuite's own code: slow, and right on any library version."""

from collections.abc import Callable
from typing import Any

import numpy as np
from robosuite.utils.errors import RandomizationError
from robosuite.utils.observables import Observable, sensor

PLACEMENT_TRIES = 100


class StockStepper:
    def __init__(self, world: Any) -> None:
        self.world = world
        self._samplers = list(world.object_property_initializers)
        self._on_sample: Callable[[], None] | None = None

        @sensor(modality="clock")
        def clock(_cache: dict[str, np.ndarray]) -> np.ndarray:
            if self._on_sample:
                self._on_sample()
            return np.zeros(2)

        # As an observable, the caller's hook runs at the very substep at which robosuite observes.
        world.add_observable(Observable("clock", clock, sampling_rate=world.control_freq))

    def reset(self, seed: int) -> None:
        """Give the scene that a new environment has after `seed(seed)` and `reset()`."""
        # Every reset appends the open/close samplers again, which shifts later resets' random stream.
        self.world.object_property_initializers = list(self._samplers)
        self.world.seed(seed)
        for _ in range(PLACEMENT_TRIES):
            try:
                return self._draw_layout()
            except RandomizationError:
                continue
        raise RuntimeError(f"the objects did not fit in {PLACEMENT_TRIES} layouts")

    def _draw_layout(self) -> None:
        self.world.reset()

    def step(self, action: np.ndarray, on_sample: Callable[[], None] | None) -> bool:
        """One control step. `on_sample` runs at the moment when LIBERO takes its observation."""
        self._on_sample = on_sample
        try:
            return bool(self.world.step(action)[2])
        finally:
            self._on_sample = None
