"""Choosing the few triangles that can affect an image, since software rendering pays for each one."""

import itertools
from typing import Any

import mujoco
import numpy as np
from numpy.typing import ArrayLike

from ctxrl.backends.sims.panda.coverage import mark_visible
from ctxrl.backends.sims.panda.meshes import Faces

_CORNERS = np.array(list(itertools.product((-1.0, 1.0), repeat=3)))
_SQUARE = np.array([(-1.0, -1.0), (1.0, -1.0), (1.0, 1.0), (-1.0, 1.0)])
MARGIN = 1.05  # Keeps whatever rounding or a multisampled edge could bring into view.
_VIEW = np.c_[MARGIN * _SQUARE, -np.ones(4)]


def _outside(boxes: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Which boxes [n, corners, 3] lie wholly beyond one side of the pyramid from 0 through `window`."""
    inward = np.cross(window, np.roll(window, -1, axis=0))
    inward *= np.sign(inward @ window.mean(axis=0))[:, None]
    return (boxes @ inward.T < 0).all(axis=1).any(axis=1)


def _shiny(model: Any, shown: np.ndarray, shape: Any) -> np.ndarray:
    reflects = (model.geom_matid >= 0) & (model.mat_reflectance[model.geom_matid] > 0)
    return np.flatnonzero(shown & reflects & (model.geom_type == shape))


def can_cull(model: Any, shown: np.ndarray) -> bool:
    """A shadow or an endless mirror can bring anything into view."""
    return not (model.light_castshadow.any() or _shiny(model, shown, mujoco.mjtGeom.mjGEOM_PLANE).size)


class Culler:
    """For square images of `size`. `shown` says which geoms are drawn, and `samples` where in a pixel."""

    def __init__(self, model: Any, faces: Faces, shown: np.ndarray, size: int, samples: ArrayLike) -> None:
        self._model, self._faces, self._size = model, faces, size
        self._samples = np.array(samples, np.float32)
        self._mirrors = _shiny(model, shown, mujoco.mjtGeom.mjGEOM_BOX)
        self._corners = np.ascontiguousarray(faces.corners(model).reshape(-1, 9).T)
        meshes, bounds = shown & (model.geom_type == mujoco.mjtGeom.mjGEOM_MESH), faces.bounds(model)
        clear = (model.geom_rgba[:, 3] < 1) | (model.geom_matid >= 0) & (
            model.mat_rgba[model.geom_matid, 3] < 1
        )
        self._always = np.isin(faces.meshes, model.geom_dataid[meshes & clear])
        self._geoms = np.flatnonzero(meshes & ~clear)
        self._spans = bounds[model.geom_dataid[self._geoms, None] + (0, 1)]
        extents = model.geom_aabb[self._geoms]
        self._boxes = extents[:, None, :3] + _CORNERS * extents[:, None, 3:]

    def visible(self, data: Any, camera: int) -> tuple[Faces, bool]:
        """The faces to draw, and whether a mirror is in view."""
        model, visible, reflects = self._model, self._always.copy(), False
        eye, zoom = data.cam_xpos[camera], np.tan(np.radians(model.cam_fovy[camera] / 2))
        # To camera axes, scaled so that the image spans ±1 at a depth of 1.
        axes = data.cam_xmat[camera].reshape(3, 3) / (zoom, zoom, 1)
        rotations, places = data.geom_xmat[self._geoms].reshape(-1, 3, 3), data.geom_xpos[self._geoms]
        self._mark(axes.T @ rotations, (places - eye) @ axes, _VIEW, False, visible)
        for mirror in self._mirrors:
            frame, size = data.geom_xmat[mirror].reshape(3, 3), model.geom_size[mirror]
            body = (data.geom_xpos[mirror] + (_CORNERS * size * MARGIN) @ frame.T - eye) @ axes
            if not _outside(body[None], _VIEW)[0]:
                normal, reflects = frame[:, 2], True  # A box reflects in its top face only.
                centre, flip = (
                    data.geom_xpos[mirror] + normal * size[2],
                    np.eye(3) - 2 * np.outer(normal, normal),
                )
                face = (centre + (_SQUARE * size[:2] * MARGIN) @ frame[:, :2].T - eye) @ axes
                images = ((places - centre) @ flip + centre - eye) @ axes
                self._mark(axes.T @ flip @ rotations, images, face, True, visible)
        return self._faces[np.flatnonzero(visible)], reflects

    def _mark(
        self,
        rotations: np.ndarray,
        places: np.ndarray,
        window: np.ndarray,
        mirrored: bool,
        visible: np.ndarray,
    ) -> None:
        """What is seen through the four corners of `window`, of geoms that are posed so in camera axes."""
        boxes, half = self._boxes @ rotations.mT + places[:, None], self._size / 2
        seen = ~(_outside(boxes, _VIEW) | _outside(boxes, window))
        # Beside the camera, a window has no outline on the screen.
        outline = window[:, :2] / -window[:, 2:] if (window[:, 2] < -0.01).all() else _SQUARE
        to_pixels = np.array([[half, 0, -half], [0, half, -half], [0, 0, -1]])
        pixels, samples = (outline.clip(-1, 1) + 1) * half, self._samples
        if mirrored:  # Swapping x and y makes the reflected faces turn the usual way again.
            to_pixels, pixels, samples = to_pixels[[1, 0, 2]], pixels[:, ::-1], samples[:, ::-1].copy()
        mark_visible(
            self._corners,
            self._spans[seen],
            (to_pixels @ np.dstack([rotations, places])[seen]).astype(np.float32),
            np.concatenate([pixels.min(axis=0), pixels.max(axis=0)], dtype=np.float32),
            samples,
            self._model.vis.map.znear * self._model.stat.extent,
            not mirrored,  # MuJoCo leaves out of a reflection whatever lies behind the mirror.
            visible,
        )
