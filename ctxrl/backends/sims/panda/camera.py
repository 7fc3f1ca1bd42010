"""Rendering a simulator's cameras, with the same pixels as stock robosuite, or as a draft."""

import contextlib
import warnings
from typing import Any

import mujoco
import numpy as np
from robosuite.utils import binding_utils

from ctxrl.backends.sims.egl import follow_claimed_card
from ctxrl.backends.sims.panda.culling import Culler, Pass
from ctxrl.backends.sims.panda.draft import simplified
from ctxrl.backends.sims.panda.libraries import APT_LINE
from ctxrl.core.errors import UsageError

COLLISION_GROUP = 0
HIDDEN_GROUP = 5
DRAFT_SIDE = 128  # Shrinking it to a thumbnail smooths its edges, as multisampling would.


class Renderer:
    def __init__(self, sim: Any, size: int, draft: bool = False) -> None:
        size = DRAFT_SIDE if draft else size
        self._model, self._data = sim.model._model, sim.data._data
        self._model.vis.global_.offwidth = self._model.vis.global_.offheight = size
        try:
            follow_claimed_card()
            with warnings.catch_warnings(action="ignore"):
                self._gl = binding_utils.GLContext(max_width=size, max_height=size, device_id=-1)
                self._gl.make_current()
            with simplified(self._model) if draft else contextlib.nullcontext():
                self._context = mujoco.MjrContext(self._model, mujoco.mjtFontScale.mjFONTSCALE_150)
        except UsageError:
            raise
        except Exception as error:  # Each OpenGL loader has its own exception types.
            raise UsageError(f"cannot render ({error}); on a bare server, run: {APT_LINE}") from error
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        self._viewport = mujoco.MjrRect(0, 0, size, size)
        self._scene = mujoco.MjvScene(self._model, maxgeom=1000)
        self._options = mujoco.MjvOption()
        self._options.geomgroup[COLLISION_GROUP] = 0
        self._camera = mujoco.MjvCamera()
        self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
        self._culler = Culler(self._model, self._options.geomgroup, size)

    def frame(self, camera: str) -> np.ndarray:
        """An upright image [size, size, 3]."""
        self._gl.make_current()  # Otherwise another environment's context draws, wrongly and silently.
        self._camera.fixedcamid = self._model.camera(camera).id
        first, *patches = self._culler.passes(self._data, self._camera.fixedcamid)
        image = self._draw(first)
        for patch in patches:
            image[patch.region] = self._draw(patch)[patch.region]
        return image[::-1]

    def _draw(self, drawing: Pass) -> np.ndarray:
        model, everything = self._model, mujoco.mjtCatBit.mjCAT_ALL
        groups = model.geom_group[drawing.hidden]
        model.geom_group[drawing.hidden] = HIDDEN_GROUP
        mujoco.mjv_updateScene(model, self._data, self._options, None, self._camera, everything, self._scene)
        model.geom_group[drawing.hidden] = groups
        self._scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = drawing.reflects
        mujoco.mjr_render(self._viewport, self._scene, self._context)
        image = np.empty((self._viewport.height, self._viewport.width, 3), np.uint8)
        mujoco.mjr_readPixels(image, None, self._viewport, self._context)
        return image

    def close(self) -> None:
        self._gl.make_current()
        self._context.free()
        self._gl.free()
