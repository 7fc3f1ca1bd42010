"""What a demonstration file says of its task, actions, timing and frames. Each writer says it differently."""

import json
import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

import h5py
import numpy as np

LIBERO_SUITES = ("libero_90", "libero_10", "libero_spatial", "libero_object", "libero_goal")
LIBERO_CONTROLLER = {"type": "OSC_POSE"}
ROBOSUITE_TASKS = {"PickPlaceCan": "Can", "NutAssemblySquare": "Square"}
ROBOSUITE = 1  # Among robomimic's types of environment.
POSE_SCALE = [0.05, 0.05, 0.05, 0.5, 0.5, 0.5]
LONGEST_REACH = 0.1  # Metres from the hand to a target that one step can ask for.


@dataclass(frozen=True)
class Header:
    dialect: Literal["ctxrl", "libero", "robosuite", "robomimic", "lerobot", "bridge"]
    tasks: tuple[str, ...] = ()  # What ctxrl might call the task, likeliest first.
    instruction: str = ""
    action_convention: str | None = None
    panda: bool = True  # Or unstated. Another arm's states can have the same width.
    shift: int = 0  # Row t of the observations precedes action t + shift.
    upside_down: bool = False


def read_header(path: Path, data: h5py.Group, demo: h5py.Group) -> Header:
    """`demo` is the first episode of `data`."""
    if "obs_steps" in demo and "action_convention" in demo.attrs:
        return Header("ctxrl")
    arguments = _table(data, "env_args")
    options = arguments.get("env_kwargs") or _table(data, "env_info")
    panda = options.get("robots", "Panda") in ("Panda", ["Panda"])
    problem = attribute(data, "bddl_file_name") or arguments.get("bddl_file") or options.get("bddl_file_name")
    if problem or ("obs/agentview_rgb" in demo and "obs/ee_pos" in demo):
        # Copies regenerated for VLA training have no attributes. Their files still carry the task's name.
        source = PureWindowsPath(problem or path)  # It takes either kind of slash.
        stem, suite = source.stem.removesuffix("_demo"), source.parent.name.removesuffix("_no_noops")
        named = (suite,) if suite.startswith("libero_") and not suite.startswith("libero_100") else ()
        suites = named if named and problem else (*named, *LIBERO_SUITES)
        return Header(
            "libero",
            tuple(f"{name}/{stem}" for name in suites),
            _stated_instruction(data) or re.sub(r"^[A-Z_]+SCENE\d+_", "", stem).replace("_", " "),
            _convention({"controller_configs": LIBERO_CONTROLLER} | options, demo),
            panda,
            shift=_libero_shift(demo),
            upside_down=attribute(data, "macros_image_convention") != "opencv",
        )
    name = str(arguments.get("env_name") or attribute(data, "env") or path.stem)
    kind = arguments.get("type", arguments.get("env_type", ROBOSUITE if "env_info" in data.attrs else None))
    task = f"robosuite/{ROBOSUITE_TASKS.get(name, name)}" if kind == ROBOSUITE else f"imported/{name}"
    dialect: Any = "robomimic" if arguments or "obs" in demo else "robosuite"
    return Header(dialect, (task,), name, _convention(options, demo), panda)


def episode_instruction(demo: h5py.Group) -> str:
    return str(_table(demo, "ep_meta").get("lang") or "")


def _stated_instruction(data: h5py.Group) -> str:
    """LIBERO's recorder gives text or a list of words, sometimes within quotes."""
    stated = _table(data, "problem_info").get("language_instruction") or attribute(
        data, "language_instruction"
    )
    return (" ".join(stated) if isinstance(stated, list) else stated or "").strip().strip('"')


def attribute(group: h5py.Group, name: str) -> Any:
    """As a plain Python value, or None. Older writers stored text as bytes."""
    value = group.attrs.get(name)
    value = value.item() if isinstance(value, np.generic | np.ndarray) else value
    return value.decode() if isinstance(value, bytes) else value


def _table(group: h5py.Group, name: str) -> dict[str, Any]:
    return dict(json.loads(attribute(group, name) or "{}"))


def _libero_shift(demo: h5py.Group) -> int:
    """LIBERO observes after each action, and regenerated copies before it. The arm's joints tell which."""
    if "obs/joint_states" not in demo or "states" not in demo or len(demo["states"]) < 2:
        return int("obs" in demo)
    rows = min(len(demo["states"]), len(demo["obs/joint_states"]))
    seen, arm = (
        demo["obs/joint_states"][: rows - 1],
        demo["states"][:rows, 1:8],
    )  # A state begins with the time.
    # Changes are compared, since observations come from a replay that can drift from the stored states.
    before, after = (np.abs(np.diff(seen - states, axis=0)).sum() for states in (arm[:-1], arm[1:]))
    return int(after <= before)


def _convention(options: dict[str, Any], demo: h5py.Group) -> str | None:
    """In the words of ctxrl's environments, so that the same controller gives the same text."""
    controller = options.get("controller_configs") or {}
    controller = controller.get("body_parts", {}).get("right", controller)  # From robosuite 1.5.
    if "type" not in controller:
        return None
    kind, size, scale = controller["type"].lower(), demo["actions"].shape[1], controller.get("output_max")
    relative = controller.get("control_delta", True) and controller.get("input_type", "delta") == "delta"
    if (kind, size) != ("osc_pose", 7):
        units = f"{size} numbers, {'delta' if relative else 'absolute'}, up to {scale}"
    elif not relative or _targets_the_hand(demo):
        units = "absolute"
    elif (scale := np.broadcast_to(scale or POSE_SCALE, 6).tolist()) == [scale[0]] * 3 + [scale[3]] * 3:
        units = f"delta {scale[0]:g} m, {scale[3]:g} rad"
    else:
        units = f"delta {scale}"
    return f"{kind}: {units}; gripper -1 open, +1 closed; {options.get('control_freq', 20):g} Hz"


def _targets_the_hand(demo: h5py.Group) -> bool:
    """Copies converted to absolute actions often keep their source's description of the controller."""
    if "obs/robot0_eef_pos" not in demo:
        return False
    gaps = demo["actions"][:, :3] - demo["obs/robot0_eef_pos"][: len(demo["actions"])]
    return bool((np.linalg.norm(gaps, axis=1) < LONGEST_REACH).all())
