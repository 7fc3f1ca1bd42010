"""Stepping and resetting that equal the stock ones bit for bit, without their wasted work."""

from collections.abc import Callable
from typing import Any

import mujoco
import numpy as np
from robosuite.models.base import MujocoModel

from ctxrl.backends.sims.panda.stock import SUBSTEPS, Stage, StockStepper
from ctxrl.backends.sims.panda.substeps import ArmState, advance


class FastStepper(StockStepper):
    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self.world.hard_reset = False
        self._model, self._data = self.world.sim.model._model, self.world.sim.data._data
        self._arm: ArmState | None = None
        self._model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_SENSOR)  # Nothing reads the forces.
        self._geom_masks: dict[str, np.ndarray] = {}
        self.world.check_contact = self._check_contact

    def _check_contact(self, first: Any, second: Any = None) -> bool:
        """robosuite's, which success checks call, looks up the name of every contact's geoms."""
        if not (isinstance(first, MujocoModel) and isinstance(second, MujocoModel)):
            return type(self.world).check_contact(self.world, first, second)
        pairs = self._data.contact.geom
        return bool((self._geom_mask(first)[pairs] & self._geom_mask(second)[pairs[:, ::-1]]).any())

    def _geom_mask(self, thing: Any) -> np.ndarray:
        if thing.name not in self._geom_masks:
            names = [self._model.geom(number).name for number in range(self._model.ngeom)]
            self._geom_masks[thing.name] = np.isin(names, thing.contact_geoms)
        return self._geom_masks[thing.name]

    def _draw_layout(self) -> None:
        """Undo what an episode changes, instead of compiling the model again."""
        self.stage.rebuild()
        self.world.robots[0].gripper.current_action = np.zeros(1)
        self._arm = None
        self.world.reset()

    def step(self, action: np.ndarray, on_sample: Callable[[], None] | None) -> bool:
        robot = self.world.robots[0]
        controller = robot.controller
        if self._arm is None:
            # The first substep runs on what the controller cached before the start state was loaded.
            self.world.sim.forward()
            robot.control(action, policy_step=True)
            self.world.sim.step()
            self._arm, done, prepared = self._connect(robot), 1, False
        else:
            mujoco.mj_step1(self._model, self._data)
            controller.ee_pos, controller.ee_ori_mat = self._arm.hand_position, self._arm.hand_rotation
            controller.new_update = False
            controller.set_goal(action[:6])
            done, prepared = 0, True

        command = (
            self._arm,
            controller.goal_pos,
            controller.goal_ori,
            robot.gripper.speed * np.sign(action[6]),
        )
        if on_sample:
            advance(*command, self.stage.observed_after - done, prepared)
            on_sample()
            done, prepared = self.stage.observed_after, False
        advance(*command, SUBSTEPS - done, prepared)
        self.stage.finish_step()
        return bool(self.world._check_success())

    def _connect(self, robot: Any) -> ArmState:
        data, controller = self._data, robot.controller
        return ArmState(
            model=self._model._address,
            data=data._address,
            site=robot.eef_site_id,
            qpos=data.qpos,
            qvel=data.qvel,
            ctrl=data.ctrl,
            bias_force=data.qfrc_bias,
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
        del self.world._observables["clock"], self.world.check_contact
        return StockStepper(self.stage)
