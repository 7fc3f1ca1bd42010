"""MuJoCo 3.3.7's contacts on the installed MuJoCo."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import mujoco
import numpy as np
import pytest
import stock_libero
from commands import ctxrl_json, read_episodes
from scipy.spatial.transform import Rotation

from ctxrl.backends.sims.panda import libraries
from ctxrl.backends.sims.panda.physics import correct_contacts
from ctxrl.backends.tasks import make_env, resolve_tasks
from ctxrl.core.errors import UsageError
from ctxrl.core.protocols import View

# Written by benchmarks/physics.py's reference run. In the last, 3.3.7 itself throws a bowl off the table.
SETTLED = json.loads((Path(__file__).parent / "stored/settled_on_mujoco_3_3_7.json").read_text())


def contacts(height, turn=(0, 0, 0), x=0.0, corrected=True, half_side=0.1):
    """Of a cube over a slab whose top is the plane z = 0, and whose edge is at x = 1."""
    quaternion = " ".join(map(str, Rotation.from_euler("xyz", turn, degrees=True).as_quat(scalar_first=True)))
    model = mujoco.MjModel.from_xml_string(
        f"""<mujoco><worldbody><geom type="box" size="1 1 0.5" pos="0 0 -0.5"/>
        <body pos="{x} 0 {height}" quat="{quaternion}"><freejoint/>
        <geom type="box" size="{half_side} {half_side} {half_side}"/></body></worldbody></mujoco>"""
    )
    if corrected:
        correct_contacts(model)
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    return data.contact.dist.copy(), data.contact.pos.copy()


def test_a_face_reports_half_its_depth_at_the_corners_of_the_shared_patch():
    distances, positions = contacts(0.08, x=0.95)
    assert distances == pytest.approx([-0.01] * 4)
    corners = [(x, y, -0.01) for x in (0.85, 1) for y in (-0.1, 0.1)]
    np.testing.assert_allclose(sorted(positions.round(9).tolist()), corners)


def test_a_model_that_did_not_ask_keeps_the_installed_contacts():
    contacts(0.08)
    assert contacts(0.08, corrected=False)[0] == pytest.approx([-0.02] * 4)


def test_crossed_edges_report_their_whole_depth():
    # The cube's edge runs along (1, 0, -1), and cuts the slab's edge 1 cm deep along (1, 0, 1).
    offset = (0.1 * np.sqrt(2) - 0.01) / np.sqrt(2)
    assert contacts(offset, (45, 45, 0), x=1 + offset)[0].min() == pytest.approx(-0.01)


def test_boxes_touch_exactly_when_the_installed_mujoco_says_so():
    rng = np.random.default_rng(0)
    poses = [(rng.uniform(0.1, 0.17), rng.uniform(0, 90, 3), rng.uniform(0.9, 1.1)) for _ in range(100)]
    touching = [[len(contacts(*pose, corrected)[0]) > 0 for pose in poses] for corrected in (True, False)]
    assert touching[0] == touching[1] and 20 < sum(touching[0]) < 80


def object_positions(model, state):
    return state[1 + model.jnt_qposadr[model.jnt_type == 0, None] + np.arange(3)]


@pytest.mark.parametrize("name", SETTLED)
def test_official_starts_settle_where_they_did_on_3_3_7(name):
    start, positions = SETTLED[name].values()
    with contextlib.closing(make_env(*resolve_tasks([name]), View())) as env:
        env.reset(start, start)
        model = env.world.sim.model._model
        np.testing.assert_allclose(object_positions(model, env.state()), positions, atol=1e-4)
    stock = stock_libero.make(name)
    stock_libero.begin(stock, start, env.init_state)
    np.testing.assert_allclose(object_positions(model, stock.get_sim_state()), positions, atol=1e-4)


def test_a_mujoco_that_cannot_be_corrected_is_refused(monkeypatch):
    monkeypatch.setattr(libraries, "version", lambda name: "3.8.0")
    libraries.physics.cache_clear()
    for task in ("libero_goal/0", "robosuite/Lift"):
        with pytest.raises(UsageError, match=r"cannot give MuJoCo 3\.8\.0 the benchmark's physics"):
            resolve_tasks([task])


def test_robosuites_tasks_need_no_libero():
    program = """
import sys
from ctxrl.backends.tasks import make_env, resolve_tasks
from ctxrl.core.protocols import View
env = make_env(*resolve_tasks(["robosuite/Lift"]), View())
print(type(env.stepper).__name__, any(name.startswith("libero") for name in sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["FastStepper", "False"], done.stderr


def test_episodes_record_their_physics():
    result = ctxrl_json("collect", "--task", "robosuite/Lift", "--policy", "scripted", "--episodes", 1)
    (episode,) = read_episodes(result["path"])
    assert episode["physics"] == f"mujoco {mujoco.__version__} with the contacts of 3.3.7"
