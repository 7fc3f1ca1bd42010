"""The benchmarks' physics on today's MuJoCo: contacts as on 3.3.7, for the models that ask for them."""

import ctypes
import functools
import inspect
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding
import mujoco
import numpy as np

from ctxrl.backends.sims.panda import box_contacts
from ctxrl.core.errors import UsageError

LIBRARY = str(next(Path(mujoco.__file__).parent.glob("libmujoco.*")))

SUNK_BOX = """<mujoco><worldbody>
    <geom type="box" size="1 1 1"/>
    <body pos="0.3 0 1.08"><freejoint/><geom type="box" size="0.1 0.1 0.1"/></body>
</worldbody></mujoco>"""  # By 2 cm.
# Newton's method now stops one iteration sooner than 3.3.7's did, which lets a grasped bowl slip otherwise.
# This tolerance, in place of 1e-8, makes it take that iteration.
SOLVER_TOLERANCE = 1e-14


def correct_on_compiling(owner: Any, correct: Callable[[Any], None]) -> None:
    """For a robosuite environment, or a class of them, which compiles its scene again at a hard reset."""
    kind: Any = owner if isinstance(owner, type) else type(owner)
    initialize = inspect.unwrap(kind._initialize_sim)  # So that a second call replaces the first.

    @functools.wraps(initialize)
    def corrected(world: Any, xml_string: str | None = None) -> None:
        initialize(world, xml_string)
        correct(world.sim.model._model)
        world.sim.reset()
        world.sim.forward()

    owner._initialize_sim = corrected if owner is kind else functools.partial(corrected, owner)


def correct_contacts(model: Any) -> None:
    """Other models in this process, such as Gymnasium's, keep the installed MuJoCo's contacts."""
    install_collider()
    _mark(model)[0] = box_contacts.MARK
    model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_MULTICCD)  # On by default since 3.8.
    model.opt.tolerance = SOLVER_TOLERANCE


def _mark(model: Any) -> np.ndarray:
    """A setting that only MuJoCo's contact override reads, which these scenes do not use."""
    return model.opt.o_friction


@functools.cache
def install_collider() -> Any:
    """The cache keeps the compiled function alive."""
    model = mujoco.MjModel.from_xml_string(SUNK_BOX)
    data = mujoco.MjData(model)
    collider = _swap_box_collider(
        box_contacts.Offsets(
            mark=_mark(model).ctypes.data - model._address,
            geom_size=_offset(model, "geom_size"),
            geom_xpos=_offset(data, "geom_xpos"),
            geom_xmat=_offset(data, "geom_xmat"),
        )
    )
    _mark(model)[0] = box_contacts.MARK
    mujoco.mj_forward(model, data)
    if data.ncon != 4 or not np.allclose(data.contact.dist, -0.01):
        raise UsageError(
            f"cannot give MuJoCo {mujoco.__version__} the benchmark's physics: "
            "a test scene's contacts are wrong with the correction"
        )
    return collider


def _swap_box_collider(offsets: box_contacts.Offsets) -> Any:
    kinds, box = int(mujoco.mjtGeom.mjNGEOMTYPES), int(mujoco.mjtGeom.mjGEOM_BOX)
    table = (ctypes.c_void_p * kinds * kinds).in_dll(ctypes.CDLL(LIBRARY), "mjCOLLISIONFUNC")
    if not llvmlite.binding.address_of_symbol(box_contacts.INSTALLED_COLLIDER):
        llvmlite.binding.add_symbol(box_contacts.INSTALLED_COLLIDER, table[box][box])
    collider = box_contacts.compile_collider(offsets)
    table[box][box] = collider.address
    return collider


def _offset(structure: Any, field: str) -> int:
    """Where a C structure keeps its pointer to that array."""
    words = ctypes.cast(structure._address, ctypes.POINTER(ctypes.c_void_p))
    array = getattr(structure, field).ctypes.data
    return 8 * next(index for index in itertools.count() if words[index] == array)
