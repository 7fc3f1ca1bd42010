"""One LIBERO task as an `Env`. Import it after `libraries.import_simulator()`."""

import contextlib
import logging
from importlib.metadata import version

import mujoco
import numpy as np
from libero.libero.envs.env_wrapper import ControlEnv

from ctxrl.backends.envs.libero import catalog
from ctxrl.backends.envs.libero.blind import without_looks
from ctxrl.backends.envs.libero.camera import Renderer
from ctxrl.backends.envs.libero.sensors import StateSensor
from ctxrl.backends.envs.libero.stock import StockStepper
from ctxrl.core.protocols import Arrays, Task, View

log = logging.getLogger(__name__)

EXACT_ON = {"mujoco": "3.3.7", "robosuite": "1.4.0"}
CAMERAS = ("agentview", "robot0_eye_in_hand")
IDLE = np.array([0.0, 0, 0, 0, 0, 0, -1])
SETTLING_STEPS = 10
ARM_JOINTS = slice(1, 8)  # In a flattened state: time, positions, velocities.
ARM_SPREAD = 0.02  # Radians, as in the official start states. LIBERO's reset leaves the arm at home.
BLOW_UPS = [int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{field}")) for field in ("QPOS", "QVEL", "QACC")]


class LiberoEnv:
    init_state: np.ndarray

    def __init__(self, task: Task, view: View) -> None:
        mujoco.set_mju_user_warning(log.debug)  # The default writes MUJOCO_LOG.TXT wherever we run.
        self.task, self._view = task, view
        self.problem = catalog.problem(task.name)
        with without_looks() if view.obs == "state" else contextlib.nullcontext():
            self._wrapper = ControlEnv(
                str(self.problem.path), use_camera_obs=False, has_offscreen_renderer=False, ignore_done=True
            )
        self.world = self._wrapper.env
        self.stepper = self._fastest_exact_stepper()
        self._renderer: Renderer | None = None
        self._official_starts: np.ndarray | None = None

    def _fastest_exact_stepper(self) -> StockStepper:
        if any(version(library) != tested for library, tested in EXACT_ON.items()):
            needed = " and ".join(f"{library} {tested}" for library, tested in EXACT_ON.items())
            log.warning("using LIBERO's slower stock stepping: the fast path needs %s", needed)
            return StockStepper(self.world)
        from ctxrl.backends.envs.libero.fast import FastStepper

        stepper = FastStepper(self.world)
        if stepper.agrees_with_stock():
            return stepper
        log.warning("using LIBERO's slower stock stepping: the fast path rounds differently on this machine")
        return stepper.retire()

    def reset(self, seed: int, official_start: int | None) -> Arrays:
        if self.world.hard_reset:  # The model that the renderer holds is about to be replaced.
            self._close_renderer()
        self.stepper.reset(seed)
        self._sensor = StateSensor(self.world)
        self.init_state = self.state()
        if official_start is None:
            self.init_state[ARM_JOINTS] += np.random.default_rng(seed).normal(0, ARM_SPREAD, 7)
        else:
            if self._official_starts is None:
                self._official_starts = catalog.official_starts(self.task.name, len(self.init_state))
            self.init_state = self._official_starts[official_start].copy()
        self._wrapper.set_init_state(self.init_state)
        for _ in range(SETTLING_STEPS - 1):
            self.step(IDLE, look=False)
        observation, _ = self.step(IDLE, look=True)
        assert observation is not None
        return observation

    def step(self, action: np.ndarray, look: bool) -> tuple[Arrays | None, bool]:
        observation: Arrays = {}
        success = self.stepper.step(action, (lambda: observation.update(self._observe())) if look else None)
        if self.world.sim.data._data.warning.number[BLOW_UPS].any():
            # MuJoCo silently restarts such a simulation, which would read as the policy's failure.
            raise RuntimeError("the simulation became unstable")
        return observation or None, success

    def state(self) -> np.ndarray:
        return self._wrapper.get_sim_state()

    def render(self, state: np.ndarray) -> np.ndarray:
        assert self._view.obs == "pixels", "a scene compiled for state has no looks"
        self._wrapper.set_init_state(state)
        return self._frame(CAMERAS[0])

    def _observe(self) -> Arrays:
        observation = self._sensor.read()
        if self._view.obs == "pixels":
            observation |= {f"{camera}_image": self._frame(camera) for camera in CAMERAS}
        return observation

    def _frame(self, camera: str) -> np.ndarray:
        if self._renderer is None:
            self._renderer = Renderer(self.world.sim, self._view.image_size)
        return self._renderer.frame(camera)

    def _close_renderer(self) -> None:
        if self._renderer:
            self._renderer.close()
            self._renderer = None

    def close(self) -> None:
        self._close_renderer()
        self._wrapper.close()
