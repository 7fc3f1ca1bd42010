"""Software rendering draws only the triangles that matter, and gets the same pixels."""

import contextlib

import numpy as np
import pytest

from ctxrl.backends.sims.panda.coverage import mark_visible
from ctxrl.backends.tasks import make_env, resolve_tasks
from ctxrl.core.protocols import View

CAMERAS = ("agentview", "robot0_eye_in_hand")


def marked(*triangles, occlude=True):
    """Each is its corners' pixels and its depth, in an image of 4 by 4 that is sampled at pixels' centres."""
    corners = np.array([[(x * z, y * z, z) for x, y in pixels] for pixels, z in triangles], np.float32)
    visible, spans = np.zeros(len(triangles), bool), np.array([[0, len(triangles)]])
    image = np.eye(3, 4, dtype=np.float32)[None], np.float32([0, 0, 4, 4]), np.float32([[0.5, 0.5]])
    mark_visible(corners.reshape(-1, 9).T.copy(), spans, *image, 0.01, occlude, visible)
    return visible.tolist()


def test_a_triangle_is_kept_if_it_faces_the_camera_and_may_be_nearest_at_a_sample():
    around = [(1.2, 1.2), (2.0, 1.2), (1.2, 2.0)]  # Holds (1.5, 1.5).
    beside = [(1.2, 1.2), (1.7, 1.2), (1.2, 1.7)]  # Only its bounding box does.
    grazing = [(1.2, 1.2), (1.799, 1.2), (1.2, 1.799)]  # Rounding could make it.
    assert marked((around, 1), (beside, 1), (grazing, 1), (around[::-1], 1)) == [True, False, True, False]
    assert marked((around, 2), (around, 1), (around, 1)) == [False, True, True]
    assert (
        marked((around, 2), (grazing, 1)) == marked((around, 2), (around, 1), occlude=False) == [True, True]
    )
    assert marked(([(x + 9, y) for x, y in around], 1), (around, -1)) == [False, False]


@contextlib.contextmanager
def renderers(name, size):
    (task,) = resolve_tasks([name])
    with contextlib.closing(make_env(task, View("pixels", size))) as env:
        from ctxrl.backends.sims.panda.camera import Renderer

        env.reset(0, None)
        with (
            contextlib.closing(Renderer(env.world.sim, size)) as culled,
            contextlib.closing(Renderer(env.world.sim, size)) as whole,
        ):
            whole._culler = None
            yield env, culled, whole


@pytest.mark.parametrize(("name", "size"), [("libero_goal/0", 96), ("libero_10/0", 160)])
def test_culled_frames_are_exact_wherever_the_arm_wanders(name, size):
    rng = np.random.default_rng(0)
    with renderers(name, size) as (env, culled, whole):
        for _ in range(6):
            action = rng.normal([0, 0, -0.3, 0, 0, 0, 0], 0.6)
            for _ in range(6):
                env.step(action, observe=False)
            for camera in CAMERAS:
                np.testing.assert_array_equal(culled.frame(camera), whole.frame(camera))
        if culled._culler:  # A GPU draws everything.
            faces, _ = culled._culler.visible(culled._data, culled._model.camera(CAMERAS[0]).id)
            assert len(faces.meshes) < 0.1 * culled._model.nmeshface


def test_a_rasteriser_that_samples_elsewhere_gets_every_triangle(monkeypatch, caplog):
    with renderers("libero_object/0", 64) as (env, _, whole):
        from ctxrl.backends.sims.panda import camera

        monkeypatch.setattr(camera, "_software_samples", lambda: [(0.5, 0.5)])
        with contextlib.closing(camera.Renderer(env.world.sim, 64)) as misled:
            for name in CAMERAS:
                np.testing.assert_array_equal(misled.frame(name), whole.frame(name))
    assert caplog.text.count("drawing every triangle") == 1
