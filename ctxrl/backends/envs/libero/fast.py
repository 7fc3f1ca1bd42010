"""Stepping and resetting that equal the stock ones bit for bit, without their wasted work."""

from collections.abc import Callable
from typing import Any

import mujoco
import numpy as np

from ctxrl.backends.envs.libero.stock import StockStepper
from ctxrl.backends.envs.libero.substeps import Rig, advance

SUBSTEPS = 25
OBSERVED_AFTER = 24  # A reset and set_init_state each advance robosuite's sampling clock.
EDITED_BY_EPISODES = ("body_pos", "body_quat", "site_rgba")  # Fixture poses and the stove's glow.


class FastStepper(StockStepper):
    def __init__(self, world: Any) -> None:
        super().__init__(world)
        world.hard_reset = False
        self._model, self._data = world.sim.model._model, world.sim.data._data
        # Building the world has already moved its fixtures, so their first poses come from the XML.
        self._pristine = {name: getattr(self._model, name).copy() for name in EDITED_BY_EPISODES}
        for fixture in world.fixtures:
            body, element = self._model.body(fixture.root_body).id, fixture.get_obj()
            self._pristine["body_pos"][body] = element.get("pos", "0 0 0").split()
            self._pristine["body_quat"][body] = element.get("quat", "1 0 0 0").split()
        self._rig: Rig | None = None

    def _draw_layout(self) -> None:
        """Undo what an episode changes, instead of compiling the model again."""
        for name, values in self._pristine.items():
            getattr(self._model, name)[:] = values
        self.world.robots[0].gripper.current_action = np.zeros(1)
        self.world.object_property_initializers += self._samplers
        self._rig = None
        self.world.reset()

    def step(self, action: np.ndarray, on_sample: Callable[[], None] | None) -> bool:
        robot = self.world.robots[0]
        controller = robot.controller
        if self._rig is None:
            # The first substep runs on what the controller cached before the start state was loaded.
            self.world.sim.forward()
            robot.control(action, policy_step=True)
            self.world.sim.step()
            self._rig, done, prepared = self._connect(robot), 1, False
        else:
            mujoco.mj_step1(self._model, self._data)
            controller.ee_pos, controller.ee_ori_mat = self._rig.hand_position, self._rig.hand_rotation
            controller.new_update = False
            controller.set_goal(action[:6])
            done, prepared = 0, True

        command = (
            self._rig,
            controller.goal_pos,
            controller.goal_ori,
            robot.gripper.speed * np.sign(action[6]),
        )
        if on_sample:
            advance(*command, OBSERVED_AFTER - done, prepared)
            on_sample()
            done, prepared = OBSERVED_AFTER, False
        advance(*command, SUBSTEPS - done, prepared)
        self.world._post_process()
        return bool(self.world._check_success())

    def _connect(self, robot: Any) -> Rig:
        data, controller = self._data, robot.controller
        return Rig(
            model=self._model._address,
            data=data._address,
            site=robot.eef_site_id,
            qpos=data.qpos,
            qvel=data.qvel,
            ctrl=data.ctrl,
            bias_force=data.qfrc_bias,
            sparse_mass=data.qM,
            hand_position=data.site_xpos[robot.eef_site_id],
            hand_rotation=data.site_xmat[robot.eef_site_id].reshape(3, 3),
            ctrl_range=self._model.actuator_ctrlrange,
            kp=controller.kp,
            kd=controller.kd,
            rest_joints=controller.initial_joint,
            fingers=robot.gripper.current_action,
        )

    def agrees_with_stock(self) -> bool:
        """Whether NumPy's BLAS and numba's round alike on this machine, which no version number tells."""
        actions = np.random.default_rng(0).uniform(-1, 1, (3, 7))
        ends = []
        for stepper in (StockStepper, FastStepper):
            self.reset(0)
            for action in actions:
                stepper.step(self, action, None)
            ends.append(self.world.sim.get_state().flatten())
        return np.array_equal(*ends)

    def retire(self) -> StockStepper:
        """Hand the world back to stock stepping."""
        self.world.hard_reset = True
        self.world.object_property_initializers = self._samplers
        del self.world._observables["clock"]
        return StockStepper(self.world)
