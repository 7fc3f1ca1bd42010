"""Simplified meshes, for frames that are drawn many times faster than exact ones."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

# A mesh's vertices are merged within cubes of a share of its diagonal, bounded in metres.
CELL_SHARE, SMALLEST_CELL, LARGEST_CELL = 0.06, 0.005, 0.03
FEW_FACES = 300
PER_FACE = ("mesh_face", "mesh_facenormal", "mesh_facetexcoord")


def clustered(vertices: np.ndarray, faces: np.ndarray, cell: float) -> tuple[np.ndarray, np.ndarray]:
    """The faces that remain, by number, and their new corners. Each cube keeps its most central vertex."""
    cubes = np.floor((vertices - vertices.min(axis=0)) / cell).astype(np.int64)
    _, cube, sizes = np.unique(cubes @ (1, 2**20, 2**40), return_inverse=True, return_counts=True)
    middles = np.stack([np.bincount(cube, axis) / sizes for axis in vertices.T], axis=1)
    by_distance = np.lexsort((np.square(vertices - middles[cube]).sum(axis=1), cube))
    corners = by_distance[sizes.cumsum() - sizes][cube][faces]
    kept = np.flatnonzero((corners != np.roll(corners, 1, axis=1)).all(axis=1))
    return kept, corners[kept]


@contextlib.contextmanager
def simplified(model: Any) -> Iterator[None]:
    """A rendering context that is made meanwhile keeps the simple meshes. The model gets its own back."""
    originals = {name: getattr(model, name).copy() for name in (*PER_FACE, "mesh_facenum")}
    samples, model.vis.quality.offsamples = model.vis.quality.offsamples, 0
    for mesh in np.flatnonzero(model.mesh_facenum > FEW_FACES):
        vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
        rows = [getattr(model, name)[model.mesh_faceadr[mesh] :] for name in PER_FACE]
        cell = np.clip(CELL_SHARE * np.linalg.norm(np.ptp(vertices, axis=0)), SMALLEST_CELL, LARGEST_CELL)
        kept, corners = clustered(vertices, rows[0][: model.mesh_facenum[mesh]], cell)
        for each in rows:  # A face keeps its own normals and its patch of the texture.
            each[: len(kept)] = each[kept]
        rows[0][: len(kept)], model.mesh_facenum[mesh] = corners, len(kept)
    try:
        yield
    finally:
        model.vis.quality.offsamples = samples
        for name, values in originals.items():
            getattr(model, name)[:] = values
