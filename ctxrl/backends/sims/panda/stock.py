"""Stepping and resetting by robosuite's own code: slow, and right on any library version."""

from collections.abc import Callable
from typing import Any

import numpy as np
from robosuite.utils.errors import RandomizationError
from robosuite.utils.observables import Observable, sensor

from ctxrl.backends.sims.panda.physics import correct_contacts

PLACEMENT_TRIES = 100
SUBSTEPS = 25


class Stage:
    """A robosuite environment. A subclass says what its resets and steps do beyond the physics."""

    observed_after = SUBSTEPS

    def __init__(self, world: Any) -> None:
        self.world = world

    @staticmethod
    def correct(model: Any) -> None:
        """Make a newly compiled model behave as the benchmark's did."""
        correct_contacts(model)

    def forget(self) -> None:
        """Drop what earlier resets left behind, and compiling the scene again would keep."""

    def rebuild(self) -> None:
        """Have the effect of compiling the scene again, random draws included, on the model in use."""

    def finish_step(self) -> None:
        """What the environment's own `step` changes after the last substep."""


class StockStepper:
    def __init__(self, stage: Stage) -> None:
        self.stage, self.world = stage, stage.world
        self._on_sample: Callable[[], None] | None = None

        @sensor(modality="clock")
        def clock(_cache: dict[str, np.ndarray]) -> np.ndarray:
            if self._on_sample:
                self._on_sample()
            return np.zeros(2)

        # As an observable, the caller's hook runs at the very substep at which robosuite observes.
        self.world.add_observable(Observable("clock", clock, sampling_rate=self.world.control_freq))

    def reset(self, seed: int) -> None:
        """Give the scene that a new environment has after `np.random.seed(seed)` and `reset()`."""
        self.stage.forget()
        np.random.seed(seed)
        for _ in range(PLACEMENT_TRIES):
            try:
                return self._draw_layout()
            except RandomizationError:
                continue
        raise RuntimeError(f"the objects did not fit in {PLACEMENT_TRIES} layouts")

    def _draw_layout(self) -> None:
        self.world.reset()

    def step(self, action: np.ndarray, on_sample: Callable[[], None] | None) -> bool:
        """One control step. `on_sample` runs at the moment when robosuite takes its observation."""
        self._on_sample = on_sample
        try:
            self.world.step(action)
            return bool(self.world._check_success())
        finally:
            self._on_sample = None
