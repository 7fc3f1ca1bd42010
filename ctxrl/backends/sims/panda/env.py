"""A robosuite world as an `Env`. Import it after `libraries.import_quietly`."""

import contextlib
import logging
from abc import ABC, abstractmethod
from importlib.metadata import version

import mujoco
import numpy as np

from ctxrl.backends.sims.panda.camera import Renderer
from ctxrl.backends.sims.panda.physics import correct_on_compiling, install_collider
from ctxrl.backends.sims.panda.stock import Stage, StockStepper
from ctxrl.backends.sims.panda.visuals import without_visuals
from ctxrl.core.protocols import Arrays, Task, View

log = logging.getLogger(__name__)

EXACT_ON_ROBOSUITE = "1.4.0"
CAMERAS = ("agentview", "robot0_eye_in_hand")
BLOW_UPS = [int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{field}")) for field in ("QPOS", "QVEL", "QACC")]


def _fastest_exact_stepper(stage: Stage) -> StockStepper:
    if version("robosuite") != EXACT_ON_ROBOSUITE:
        log.warning("using robosuite's slower stock stepping: the fast path needs %s", EXACT_ON_ROBOSUITE)
        return StockStepper(stage)
    from ctxrl.backends.sims.panda.fast import FastStepper

    stepper = FastStepper(stage)
    if stepper.agrees_with_stock():
        return stepper
    log.warning("using robosuite's slower stock stepping: the fast path rounds differently on this machine")
    return stepper.retire()


class PandaEnv(ABC):
    init_state: np.ndarray

    def __init__(self, task: Task, view: View) -> None:
        mujoco.set_mju_user_warning(log.debug)  # The default writes MUJOCO_LOG.TXT wherever we run.
        self.task, self._view = task, view
        install_collider()  # First, since its check compiles a scene, and MuJoCo saves only the latest.
        with without_visuals() if view.obs == "state" else contextlib.nullcontext():
            stage = self._build()
        self.world = stage.world
        stage.correct(self.world.sim.model._model)
        correct_on_compiling(self.world, stage.correct)
        self.stepper = _fastest_exact_stepper(stage)
        self._renderers: dict[bool, Renderer] = {}  # By whether each draws drafts.

    @abstractmethod
    def _build(self) -> Stage: ...

    @abstractmethod
    def _begin(self, seed: int, official_start: int | None) -> Arrays:
        """From a fresh layout to the first observation. Sets `init_state`."""

    @abstractmethod
    def sense(self) -> Arrays:
        """The observation without its images."""

    @abstractmethod
    def _load(self, state: np.ndarray) -> None: ...

    def reset(self, seed: int, official_start: int | None) -> Arrays:
        if self.world.hard_reset:  # The model that the renderer holds is about to be replaced.
            self._close_renderer()
        self.stepper.reset(seed)
        return self._begin(seed, official_start)

    def step(self, action: np.ndarray, observe: bool) -> tuple[Arrays | None, bool]:
        observation: Arrays = {}
        success = self.stepper.step(
            action, (lambda: observation.update(self._observe())) if observe else None
        )
        if self.world.sim.data._data.warning.number[BLOW_UPS].any():
            # MuJoCo silently restarts such a simulation, which would read as the policy's failure.
            raise RuntimeError("the simulation became unstable")
        return observation or None, success

    def state(self) -> np.ndarray:
        return self.world.sim.get_state().flatten()

    def render(self, state: np.ndarray) -> np.ndarray:
        assert self._view.obs == "pixels", "a scene compiled for state has no looks"
        self._load(state)
        return self._frame(CAMERAS[0])

    def look(self, draft: bool) -> Arrays:
        sim = self.world.sim
        mujoco.mj_comPos(sim.model._model, sim.data._data)
        mujoco.mj_camlight(sim.model._model, sim.data._data)
        return self._frames(draft)

    def _observe(self) -> Arrays:
        return self.sense() | (self._frames() if self._view.obs == "pixels" else {})

    def _frames(self, draft: bool = False) -> Arrays:
        return {f"{camera}_image": self._frame(camera, draft) for camera in CAMERAS}

    def _frame(self, camera: str, draft: bool = False) -> np.ndarray:
        if draft not in self._renderers:
            self._renderers[draft] = Renderer(self.world.sim, self._view.image_size, draft)
        return self._renderers[draft].frame(camera)

    def _close_renderer(self) -> None:
        while self._renderers:
            self._renderers.popitem()[1].close()

    def close(self) -> None:
        self._close_renderer()
        self.world.close()
