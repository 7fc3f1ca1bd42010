"""One LIBERO task as an `Env`. Import it after `libraries.import_simulator()`."""

import functools
import tempfile
from typing import Any

import mujoco
import numpy as np
from libero.libero.envs.env_wrapper import ControlEnv

from ctxrl.backends.sims.libero import catalog
from ctxrl.backends.sims.libero.posing import Poser
from ctxrl.backends.sims.panda.env import PandaEnv
from ctxrl.backends.sims.panda.stock import Stage
from ctxrl.core.protocols import Arrays, Task

IDLE = np.array([0.0, 0, 0, 0, 0, 0, -1])
SETTLING_STEPS = 10
ARM_JOINTS = slice(1, 8)  # In a flattened state: time, positions, velocities.
ARM_SPREAD = 0.02  # Radians, as in the official start states. LIBERO's reset leaves the arm at home.
EDITED_BY_EPISODES = ("body_pos", "body_quat", "site_rgba")  # Fixture poses and the stove's glow.


class LiberoStage(Stage):
    observed_after = 24  # A reset and set_init_state each advance robosuite's sampling clock.

    def __init__(self, world: Any) -> None:
        super().__init__(world)
        self._samplers = list(world.object_property_initializers)
        model = world.sim.model._model
        # Building the world has already moved its fixtures, so their first poses come from the XML.
        self._pristine = {name: getattr(model, name).copy() for name in EDITED_BY_EPISODES}
        for fixture in world.fixtures:
            body, element = model.body(fixture.root_body).id, fixture.get_obj()
            self._pristine["body_pos"][body] = element.get("pos", "0 0 0").split()
            self._pristine["body_quat"][body] = element.get("quat", "1 0 0 0").split()

    @staticmethod
    def correct(model: Any) -> None:
        Stage.correct(model)
        # MuJoCo 3.3.3 began to load some textures as sRGB, darker than any checkpoint was trained on.
        model.tex_colorspace[:] = mujoco.mjtColorSpace.mjCOLORSPACE_LINEAR

    def forget(self) -> None:
        # Every reset appends the open/close samplers again, which shifts later resets' random stream.
        self.world.object_property_initializers = list(self._samplers)

    def rebuild(self) -> None:
        for name, values in self._pristine.items():
            getattr(self.world.sim.model._model, name)[:] = values
        self.world.object_property_initializers += self._samplers

    def finish_step(self) -> None:
        self.world._post_process()


class LiberoEnv(PandaEnv):
    def _build(self) -> Stage:
        self.problem = catalog.problem(self.task)
        with tempfile.NamedTemporaryFile("w", suffix=".bddl") as file:  # LIBERO takes only a path.
            print(self.problem.text, file=file, flush=True)
            self._wrapper = ControlEnv(
                file.name, use_camera_obs=False, has_offscreen_renderer=False, ignore_done=True
            )
        return LiberoStage(self._wrapper.env)

    def sense(self) -> Arrays:
        return self._poser.sensor.read()

    def load(self, state: np.ndarray, first: Arrays) -> None:
        self._poser.load(state, first)
        self.world._post_process()  # Lights a stove that is on.

    def pose(self, wanted: Arrays) -> bool:
        return self._poser.pose(wanted)

    def has_reached(self, task: Task) -> bool:
        known = self.world.object_states_dict  # A region of the table may be another task's alone.
        return all(
            set(goal[1:]) <= known.keys() and self.world._eval_predicate(goal)
            for goal in catalog.problem(task).goal
        )

    @functools.cached_property
    def _poser(self) -> Poser:
        return Poser(self.world)

    @functools.cached_property
    def _official_starts(self) -> np.ndarray:
        return catalog.start_states(self.task, len(self.state()))

    def _load(self, state: np.ndarray) -> None:
        self._wrapper.set_init_state(state)

    def _begin(self, seed: int, official_start: int | None) -> Arrays:
        self._poser = Poser(self.world)  # Stock stepping has compiled a new model.
        self.init_state = self.state()
        if official_start is None:
            self.init_state[ARM_JOINTS] += np.random.default_rng(seed).normal(0, ARM_SPREAD, 7)
        else:
            self.init_state = self._official_starts[official_start].copy()
        self._load(self.init_state)
        for _ in range(SETTLING_STEPS - 1):
            self.step(IDLE, observe=False)
        observation, _ = self.step(IDLE, observe=True)
        assert observation is not None
        return observation
