"""A scene's triangles as the renderer gets them: all of them, some of them, or simplified for a draft."""

from dataclasses import dataclass
from typing import Any, Self

import mujoco
import numpy as np

# For a draft, a mesh's vertices are merged within cubes of a share of its diagonal, bounded in metres.
CELL_SHARE, SMALLEST_CELL, LARGEST_CELL = 0.06, 0.005, 0.03
FEW_FACES = 300
PER_FACE = ("mesh_face", "mesh_facenormal", "mesh_facetexcoord")
PER_MESH = ("mesh_faceadr", "mesh_facenum", "mesh_graphadr")


@dataclass(frozen=True)
class Faces:
    meshes: np.ndarray  # Each face's, in ascending order.
    indices: np.ndarray  # [faces, PER_FACE, 3], into its mesh's vertices, normals and texture coordinates.

    @classmethod
    def of(cls, model: Any) -> Self:
        meshes = np.repeat(np.arange(model.nmesh), model.mesh_facenum)
        return cls(meshes, np.stack([getattr(model, name) for name in PER_FACE], axis=1))

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(self.meshes[rows], self.indices[rows])

    def bounds(self, model: Any) -> np.ndarray:
        """Where each mesh's faces begin, and where the last one's end."""
        return np.searchsorted(self.meshes, np.arange(model.nmesh + 1))

    def corners(self, model: Any) -> np.ndarray:
        """[faces, 3, xyz]"""
        return model.mesh_vert.take(self.indices[:, 0] + model.mesh_vertadr[self.meshes, None], axis=0)

    def simplified(self, model: Any) -> Self:
        """A face keeps its own normals and its patch of the texture."""
        indices, kept, bounds = self.indices.copy(), np.full(len(self.meshes), True), self.bounds(model)
        for mesh in np.flatnonzero(np.diff(bounds) > FEW_FACES):
            rows = slice(bounds[mesh], bounds[mesh + 1])
            vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
            cell = np.clip(CELL_SHARE * np.linalg.norm(np.ptp(vertices, axis=0)), SMALLEST_CELL, LARGEST_CELL)
            indices[rows, 0] = corners = merged(vertices, cell)[indices[rows, 0]]
            kept[rows] = (corners != np.roll(corners, 1, axis=1)).all(axis=1)
        return type(self)(self.meshes[kept], indices[kept])

    def upload(self, model: Any, context: Any) -> None:
        """MuJoCo uploads only from a model, so this one lends its arrays for a moment."""
        count, bounds = len(self.meshes), self.bounds(model)
        lent = [*(getattr(model, name)[:count] for name in PER_FACE), *(getattr(model, n) for n in PER_MESH)]
        originals = [array.copy() for array in lent]
        values = (*self.indices.swapaxes(0, 1), bounds[:-1], np.diff(bounds), -1)  # No hull is ever shown.
        try:
            for array, value in zip(lent, values, strict=True):
                array[:] = value
            for mesh in range(model.nmesh):
                mujoco.mjr_uploadMesh(model, context, mesh)
        finally:
            for array, original in zip(lent, originals, strict=True):
                array[:] = original


def merged(vertices: np.ndarray, cell: float) -> np.ndarray:
    """For each vertex, the number of the most central one in its cube."""
    cubes = np.floor((vertices - vertices.min(axis=0)) / cell).astype(np.int64)
    _, cube, sizes = np.unique(cubes @ (1, 2**20, 2**40), return_inverse=True, return_counts=True)
    middles = np.stack([np.bincount(cube, axis) / sizes for axis in vertices.T], axis=1)
    by_distance = np.lexsort((np.square(vertices - middles[cube]).sum(axis=1), cube))
    return by_distance[sizes.cumsum() - sizes][cube]
