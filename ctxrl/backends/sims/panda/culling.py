"""Drawing only the meshes that can affect a camera's image.

Software rendering is bound by triangles, and most of a scene's lie outside any one view.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np

_CORNERS = np.array(list(itertools.product((-1.0, 1.0), repeat=3)))
_SQUARE = np.array([(-1.0, -1.0), (1.0, -1.0), (1.0, 1.0), (-1.0, 1.0)])
MARGIN = 1.05  # Keeps whatever rounding or a multisampled edge could bring into view.
COST_OF_A_PASS = 50_000  # In triangles.


def _outside(boxes: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Which boxes [n, corners, 3] lie wholly beyond one side of the pyramid from 0 through `window`."""
    inward = np.cross(window, np.roll(window, -1, axis=0))
    inward *= np.sign(inward @ window.mean(axis=0))[:, None]
    return (boxes @ inward.T < 0).all(axis=1).any(axis=1)


def _window(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return np.c_[np.where(_SQUARE < 0, low, high), -np.ones(4)]


@dataclass(frozen=True)
class Pass:
    """One drawing of the scene, of which `region` is kept."""

    hidden: np.ndarray
    reflects: bool
    region: tuple[slice, slice] = (slice(None), slice(None))  # Rows from the bottom, and columns.


class Culler:
    def __init__(self, model: Any, shown_groups: np.ndarray, size: int) -> None:
        self._model, self._size = model, size
        shown = shown_groups[model.geom_group] > 0
        shiny = shown & (model.geom_matid >= 0) & (model.mat_reflectance[model.geom_matid] > 0)
        self._mirrors = np.flatnonzero(shiny & (model.geom_type == mujoco.mjtGeom.mjGEOM_BOX))
        # A shadow or an endless mirror can bring anything into view.
        endless = shiny[model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE].any()
        self._possible = not (endless or model.light_castshadow.any())
        self._meshes = np.flatnonzero(shown & (model.geom_type == mujoco.mjtGeom.mjGEOM_MESH))
        self._triangles = model.mesh_facenum[model.geom_dataid[self._meshes]]
        bounds = model.geom_aabb[self._meshes]
        self._boxes = bounds[:, None, :3] + _CORNERS * bounds[:, None, 3:]

    def passes(self, data: Any, camera: int) -> list[Pass]:
        """What to draw for a square image, in order."""
        if not self._possible:
            return [Pass(self._meshes[:0], True)]
        eye, axes = data.cam_xpos[camera], data.cam_xmat[camera].reshape(3, 3)
        zoom = np.tan(np.radians(self._model.cam_fovy[camera] / 2))

        def on_screen(points: np.ndarray) -> np.ndarray:
            """In camera axes, scaled so that the image spans ±1 at a depth of 1."""
            return (points - eye) @ axes / (zoom, zoom, 1)

        rotations = data.geom_xmat[self._meshes].reshape(-1, 3, 3)
        boxes = self._boxes @ rotations.transpose(0, 2, 1) + data.geom_xpos[self._meshes, None]
        view = _window(np.full(2, -MARGIN), np.full(2, MARGIN))
        out_of_view, unreflected = _outside(on_screen(boxes), view), np.full(len(boxes), True)
        mirror_corners = []
        for mirror in self._mirrors:
            frame, size = data.geom_xmat[mirror].reshape(3, 3), self._model.geom_size[mirror]
            body = on_screen(data.geom_xpos[mirror] + (_CORNERS * size * MARGIN) @ frame.T)
            if not _outside(body[None], view)[0]:
                normal = frame[:, 2]  # A box reflects in its top face only.
                centre = data.geom_xpos[mirror] + normal * size[2]
                face = on_screen(centre + (_SQUARE * size[:2] * MARGIN) @ frame[:, :2].T)
                images = on_screen(boxes - 2 * ((boxes - centre) @ normal)[..., None] * normal)
                unreflected &= _outside(images, view) | _outside(images, face)
                mirror_corners.append(body)

        plain = Pass(self._meshes[out_of_view], False)
        if not mirror_corners:
            return [plain]
        whole, corners = Pass(self._meshes[out_of_view & unreflected], True), np.concatenate(mirror_corners)
        if (corners[:, 2] > -0.01).any():  # Beside the camera, it has no outline on the screen.
            return [whole]

        # With a mirror, MuJoCo draws every mesh twice. Few matter to the mirror's own pixels, so it can be
        # cheaper to draw the scene without it, and then patch those.
        outline = ((corners[:, :2] / -corners[:, 2:] + 1) / 2 * self._size).clip(0, self._size)
        low, high = (
            np.floor(outline.min(axis=0) - 1).clip(0).astype(int),
            np.ceil(outline.max(axis=0) + 1).astype(int),
        )
        patch_view = _window(2 * (low - 1) / self._size - 1, 2 * (high + 1) / self._size - 1)
        unneeded = (out_of_view | _outside(on_screen(boxes), patch_view)) & unreflected
        patch = Pass(self._meshes[unneeded], True, (slice(low[1], high[1]), slice(low[0], high[0])))
        in_two = self._triangles[~out_of_view].sum() + 2 * self._triangles[~unneeded].sum() + COST_OF_A_PASS
        return [plain, patch] if in_two < 2 * self._triangles[~(out_of_view & unreflected)].sum() else [whole]
