"""Finding the meshes that cannot affect a camera's image.

Software rendering is bound by triangles, and most of a scene's lie outside any one view.
"""

import itertools
from typing import Any

import mujoco
import numpy as np

_CORNERS = np.array(list(itertools.product((-1.0, 1.0), repeat=3)))
_SQUARE = np.array([(-1.0, -1.0), (1.0, -1.0), (1.0, 1.0), (-1.0, 1.0)])
MARGIN = 1.05  # Keeps whatever rounding or a multisampled edge could bring into view.


def _outside(boxes: np.ndarray, eye: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Which boxes [n, corners, 3] lie wholly beyond one side of the pyramid from `eye` through `window`."""
    edges = window - eye
    inward = np.cross(edges, np.roll(edges, -1, axis=0))
    inward *= np.sign(inward @ edges.mean(axis=0))[:, None]
    return ((boxes - eye) @ inward.T < 0).all(axis=1).any(axis=1)


class Culler:
    def __init__(self, model: Any, shown_groups: np.ndarray) -> None:
        self._model = model
        shown = shown_groups[model.geom_group] > 0
        # A mesh out of view may still cast a shadow into it.
        cullable = shown & (model.geom_type == mujoco.mjtGeom.mjGEOM_MESH) & ~model.light_castshadow.any()
        self._meshes = np.flatnonzero(cullable)
        bounds = model.geom_aabb[self._meshes]
        self._boxes = bounds[:, None, :3] + _CORNERS * bounds[:, None, 3:]
        shiny = (model.geom_matid >= 0) & (model.mat_reflectance[model.geom_matid] > 0)
        self._flat = model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE
        self._mirrors = np.flatnonzero(
            shown & shiny & (self._flat | (model.geom_type == mujoco.mjtGeom.mjGEOM_BOX))
        )

    def hidden(self, data: Any, camera: int) -> tuple[np.ndarray, bool]:
        """The geoms that a square image does not need, and whether it shows any mirror."""
        rotations = data.geom_xmat[self._meshes].reshape(-1, 3, 3)
        boxes = self._boxes @ rotations.transpose(0, 2, 1) + data.geom_xpos[self._meshes, None]
        eye = data.cam_xpos[camera]
        half_width = MARGIN * np.tan(np.radians(self._model.cam_fovy[camera] / 2))
        window = eye + np.c_[_SQUARE * half_width, -np.ones(4)] @ data.cam_xmat[camera].reshape(3, 3).T
        unneeded = _outside(boxes, eye, window)

        reflects = False
        for mirror in self._mirrors:
            axes, size = data.geom_xmat[mirror].reshape(3, 3), self._model.geom_size[mirror]
            if self._flat[mirror]:  # It may be endless.
                return self._meshes[:0], True
            body = data.geom_xpos[mirror] + (_CORNERS * size * MARGIN) @ axes.T
            if _outside(body[None], eye, window)[0]:
                continue
            reflects = True
            normal = axes[:, 2]  # A box reflects in its top face only.
            centre = data.geom_xpos[mirror] + normal * size[2]
            face = centre + (_SQUARE * size[:2] * MARGIN) @ axes[:, :2].T
            images = boxes - 2 * ((boxes - centre) @ normal)[..., None] * normal
            unneeded &= _outside(images, eye, window) | _outside(images, eye, face)
        return self._meshes[unneeded], reflects
