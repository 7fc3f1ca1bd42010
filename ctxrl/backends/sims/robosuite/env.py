"""One robosuite task as an `Env`. Import it after `import_quietly("robosuite")`."""

import mujoco
import numpy as np
import robosuite

from ctxrl.backends.sims.panda.env import PandaEnv
from ctxrl.backends.sims.panda.stock import Stage
from ctxrl.core.protocols import Arrays, Task, View

ROBOT_KEYS = ("robot0_eef_pos", "robot0_eef_quat", "robot0_gripper_qpos")
CUBE_HALF_SIDES = (0.020, 0.022)


class LiftStage(Stage):
    """Lift draws its cube's size whenever it builds the scene."""

    def rebuild(self) -> None:
        cube, model = self.world.cube, self.world.sim.model._model
        cube.size = list(np.random.uniform(*CUBE_HALF_SIDES, 3))
        # MuJoCo's compiler works out the mass and the bounds, so that they round as in the whole scene.
        spec = mujoco.MjSpec()
        spec.worldbody.add_body().add_geom(
            type=mujoco.mjtGeom.mjGEOM_BOX, size=cube.size, density=cube.density
        )
        alone, body = spec.compile(), self.world.cube_body_id
        for field in ("geom_size", "geom_rbound", "geom_aabb"):
            getattr(model, field)[model.geom_bodyid == body] = getattr(alone, field)[0]
        model.body_mass[body], model.body_inertia[body] = alone.body_mass[1], alone.body_inertia[1]
        model.bvh_aabb[model.body_bvhadr[body]] = alone.bvh_aabb[alone.body_bvhadr[1]]
        mujoco.mj_setConst(model, self.world.sim.data._data)
        # It scales the solver's tolerance, and only the compiler would bring it up to date.
        model.stat.meaninertia = model.dof_M0.cumsum()[-1] / model.nv


class RobosuiteEnv(PandaEnv):
    def __init__(self, task: Task, view: View, kind: str) -> None:
        self.kind = kind
        super().__init__(task, view)

    def _build(self) -> Stage:
        world = robosuite.make(
            self.kind,
            robots="Panda",
            controller_configs=robosuite.load_controller_config(default_controller="OSC_POSE"),
            control_freq=20,
            use_camera_obs=False,
            has_offscreen_renderer=False,
            ignore_done=True,
        )
        return LiftStage(world) if self.kind == "Lift" else Stage(world)

    def _begin(self, seed: int, official_start: int | None) -> Arrays:
        self.init_state = self.state()
        return self._observe()

    def sense(self) -> Arrays:
        """By robosuite's own sensors, in its order, because some read what others have cached."""
        readings: Arrays = {}
        objects = []
        for name, observable in self.world._observables.items():
            if name in ROBOT_KEYS or (observable.modality == "object" and observable.is_enabled()):
                readings[name] = observable._sensor(readings)
                if name not in ROBOT_KEYS and observable.is_active():
                    objects.append(readings[name])
        return {key: readings[key] for key in ROBOT_KEYS} | {"object": np.concatenate(objects)}

    def _load(self, state: np.ndarray) -> None:
        self.world.sim.set_state_from_flattened(state)
        self.world.sim.forward()
