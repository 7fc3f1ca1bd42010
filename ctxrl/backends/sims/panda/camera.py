"""Rendering a simulator's cameras, with the same pixels as stock robosuite, or as a draft."""

import logging
import warnings
from typing import Any

import mujoco
import numpy as np
from robosuite.utils import binding_utils

from ctxrl.backends.sims.egl import follow_claimed_card
from ctxrl.backends.sims.panda.coverage import MOST_SAMPLES
from ctxrl.backends.sims.panda.culling import Culler, can_cull
from ctxrl.backends.sims.panda.libraries import APT_LINE
from ctxrl.backends.sims.panda.meshes import Faces
from ctxrl.core.errors import UsageError

log = logging.getLogger(__name__)

COLLISION_GROUP = 0
DRAFT_SIDE = 128  # Shrinking it to a thumbnail smooths its edges, as multisampling would.


class Renderer:
    def __init__(self, sim: Any, size: int, draft: bool = False) -> None:
        size = DRAFT_SIDE if draft else size
        self._model = model = sim.model._model
        self._data = sim.data._data
        self._open(size, samples=0 if draft else model.vis.quality.offsamples)
        self._viewport = mujoco.MjrRect(0, 0, size, size)
        self._scene = mujoco.MjvScene(model, maxgeom=1000)
        self._options = mujoco.MjvOption()
        self._options.geomgroup[COLLISION_GROUP] = 0
        self._camera = mujoco.MjvCamera()
        self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED

        self._faces, shown = Faces.of(model), self._options.geomgroup[model.geom_group] > 0
        self._culler: Culler | None = None
        if draft:  # Its faces are too few to repay culling.
            self._faces.simplified(model).upload(model, self._context)
        elif (samples := _software_samples()) and can_cull(model, shown):
            self._culler = Culler(model, self._faces, shown, size, samples)
        self._checked = False  # Against a drawing of every face.

    def _open(self, size: int, samples: int) -> None:
        visual = self._model.vis
        visual.global_.offwidth = visual.global_.offheight = size
        usual_samples, visual.quality.offsamples = visual.quality.offsamples, samples
        try:
            follow_claimed_card()
            with warnings.catch_warnings(action="ignore"):
                self._gl = binding_utils.GLContext(max_width=size, max_height=size, device_id=-1)
                self._gl.make_current()
            self._context = mujoco.MjrContext(self._model, mujoco.mjtFontScale.mjFONTSCALE_150)
        except UsageError:
            raise
        except Exception as error:  # Each OpenGL loader has its own exception types.
            raise UsageError(f"cannot render ({error}); on a bare server, run: {APT_LINE}") from error
        finally:
            visual.quality.offsamples = usual_samples
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)

    def frame(self, camera: str) -> np.ndarray:
        """An upright image [size, size, 3]."""
        self._gl.make_current()  # Otherwise another environment's context draws, wrongly and silently.
        self._camera.fixedcamid = self._model.camera(camera).id
        if not self._culler:
            return self._draw()
        whole = None if self._checked else self._draw()
        faces, reflects = self._culler.visible(self._data, self._camera.fixedcamid)
        faces.upload(self._model, self._context)
        image, self._checked = self._draw(reflects), True
        if whole is None or np.array_equal(image, whole):
            return image
        log.warning("drawing every triangle, which is slower: this Mesa places its samples differently")
        self._faces.upload(self._model, self._context)
        self._culler = None
        return whole

    def _draw(self, reflects: bool = True) -> np.ndarray:
        model, everything = self._model, mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(model, self._data, self._options, None, self._camera, everything, self._scene)
        self._scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = reflects
        mujoco.mjr_render(self._viewport, self._scene, self._context)
        image = np.empty((self._viewport.height, self._viewport.width, 3), np.uint8)
        mujoco.mjr_readPixels(image, None, self._viewport, self._context)
        return image[::-1]

    def close(self) -> None:
        self._gl.make_current()
        self._context.free()
        self._gl.free()


def _software_samples() -> list[tuple[float, float]]:
    """Where in a pixel Mesa's software rasteriser looks. A GPU gains nothing from culling, and gets none."""
    from OpenGL import GL  # Only once a context exists.

    in_software = GL.glGetString(GL.GL_RENDERER).startswith(b"llvmpipe")
    if not in_software or (count := GL.glGetIntegerv(GL.GL_SAMPLES)) > MOST_SAMPLES:
        return []
    places = [tuple(GL.glGetMultisamplefv(GL.GL_SAMPLE_POSITION, number)) for number in range(count)]
    return places or [(0.5, 0.5)]
