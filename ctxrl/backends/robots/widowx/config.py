"""The `--arm` file: one arm's limits and cameras, and how its state and actions map to a policy's."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ctxrl.backends.sims.panda import ACTION_CONVENTION
from ctxrl.core.errors import UsageError, nearest
from ctxrl.core.files import read_toml
from ctxrl.core.prompts import tidy_prompt
from ctxrl.core.protocols import Arrays, is_image
from ctxrl.core.settings import Settings, first_fault

HERTZ = 5
AXES = ("x", "y", "z", "roll", "pitch", "yaw", "gripper")  # Of the server's states, and of its actions.
BLANK = "blank"
PI0_STATE = "pi0"  # Under [state], it stands for the keys from which the Pi0 family builds its state.
PI0_STATE_SIZE = 8

Number = Annotated[float, Field(strict=True)]
Point = tuple[Number, Number, Number]
Axis = Literal["x", "y", "z", "roll", "pitch", "yaw", "gripper"]
Words = Annotated[str, AfterValidator(tidy_prompt)]


class Limits(Settings):
    # The server's own default box, cut off at the table that the arm stands on, and well within its 0.05 m
    # and 0.25 rad a step.
    low: Point = (0.1, -0.15, 0.0)
    high: Point = (0.45, 0.25, 0.18)
    step_metres: Number = Field(default=0.03, gt=0, le=0.05)
    step_radians: Number = Field(default=0.15, ge=0, le=0.25)
    turn_radians: Number = Field(default=1.6, ge=0, le=3.15)  # From pointing straight down.
    lag_metres: Number = Field(default=0.1, gt=0, le=0.3)  # Between the arm and its target.

    @model_validator(mode="after")
    def _is_a_box_in_reach(self) -> Self:
        if not all(-1 <= low < high <= 1 for low, high in zip(self.low, self.high, strict=True)):
            raise ValueError("low must be below high on every axis, and both in metres, within 1 of the base")
        return self


class Timing(Settings):
    """In seconds."""

    look_ahead: Number = Field(default=0.1, gt=0, lt=1 / HERTZ)  # For the cameras and the policy.
    reply: Number = Field(default=2.0, gt=0, le=10)
    frozen: Number = Field(default=0.5, gt=0, le=10)
    stale: Number = Field(default=1.0, gt=0, le=10)
    home: Number = Field(default=60.0, gt=0, le=600)


class EpisodeSettings(Settings):
    max_steps: int = Field(default=60, ge=1, le=3000, strict=True)
    start: Point = (0.3, 0.0, 0.15)
    objects: tuple[Words, ...] = Field(default=(), max_length=100)


class Actions(Settings):
    """What a policy's numbers mean."""

    order: tuple[str, ...] = AXES
    metres: Number = Field(default=0.03, gt=0, le=1)
    radians: Number = Field(default=0.15, gt=0, le=10)
    open: Number = -1.0
    closed: Number = 1.0

    @model_validator(mode="after")
    def _is_unambiguous(self) -> Self:
        axes = [name if name == "-gripper" else name.removeprefix("-") for name in self.order]
        if not axes or len(set(axes)) < len(axes) or set(axes) - set(AXES):
            raise ValueError(f"order takes each of {', '.join(AXES)} at most once; -x reverses a motion")
        if self.open == self.closed:
            raise ValueError("open and closed must differ")
        return self

    @property
    def convention(self) -> str:
        order = "" if self.order == AXES else f"{' '.join(self.order)}; "
        return (
            f"widowx: {order}delta {self.metres:g} m, {self.radians:g} rad; "
            f"gripper {self.open:+g} open, {self.closed:+g} closed; {HERTZ} Hz"
        )

    def to_arm(self, action: np.ndarray) -> np.ndarray:
        """Metres, radians, and the gripper from 0 closed to 1 open. One that is not mapped stays open."""
        columns, scale, zero = self._affine()
        command = np.array([0.0] * 6 + [1.0])
        command[columns] = (action - zero) * scale
        return command

    def from_arm(self, command: np.ndarray) -> np.ndarray:
        columns, scale, zero = self._affine()
        return command[columns] / scale + zero

    def _affine(self) -> tuple[list[int], np.ndarray, np.ndarray]:
        columns = [AXES.index(name.removeprefix("-")) for name in self.order]
        signs = np.array([-1 if name.startswith("-") else 1 for name in self.order])
        scale = np.array([self.metres] * 3 + [self.radians] * 3 + [1 / (self.open - self.closed)])
        return columns, signs * scale[columns], np.array([0] * 6 + [self.closed])[columns]


NAMED = {"widowx": Actions(), "bridge": Actions(metres=1, radians=1, open=1, closed=0)}
# How a policy's options state its actions: by one of those names, or in full.
CONVENTIONS = {"libero": ACTION_CONVENTION} | {name: actions.convention for name, actions in NAMED.items()}
Convention = Annotated[str, AfterValidator(lambda name: CONVENTIONS.get(name, name))]


def _by_name(given: object) -> object:
    if isinstance(given, str) and given not in NAMED:
        raise ValueError(f"it is a table, or one of {', '.join(NAMED)}")
    return NAMED[given] if isinstance(given, str) else given


class Reading(Settings):
    """One number of a policy's state: `of` × `scale` + `offset`."""

    of: Axis | None = None
    scale: Number = 1.0
    offset: Number = 0.0

    @model_validator(mode="before")
    @classmethod
    def _short_forms(cls, given: object) -> object:
        return (
            {"of": given}
            if isinstance(given, str)
            else given
            if isinstance(given, dict)
            else {"offset": given}
        )


class Waypoint(Settings):
    to: Point
    spread: Point = (0.0, 0.0, 0.0)  # Each episode moves the point by up to this much.
    gripper: Literal["open", "closed"] = "open"
    wait: int = Field(default=0, ge=0, strict=True)  # Steps, once there.
    caption: Words = ""


class ArmConfig(Settings):
    limits: Limits = Limits()
    timing: Timing = Timing()
    episode: EpisodeSettings = EpisodeSettings()
    actions: Annotated[Actions, BeforeValidator(_by_name)] = Actions()
    cameras: dict[str, Annotated[str, Field(min_length=1)]] = Field(
        default={"scene_image": "/blue/image_raw"}, max_length=8
    )
    state: dict[str, Annotated[list[Reading], Field(min_length=1)]] = Field(
        default={"robot_state": list(AXES)}, validate_default=True, min_length=1
    )
    waypoints: tuple[Waypoint, ...] = ()

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for key in (*self.cameras, *self.state):
            if not re.fullmatch(r"\w+", key) or is_image(key) != (key in self.cameras):
                raise ValueError(f"bad key {key!r}: a key is one word, and ends in _image just for a camera")
        if not self.topics:
            raise ValueError("[cameras] needs a camera that is not blank")
        if len(self.state.get(PI0_STATE, ())) > PI0_STATE_SIZE:
            raise ValueError(f"the Pi0 family's state has at most {PI0_STATE_SIZE} numbers")
        for point in (self.episode.start, *(waypoint.to for waypoint in self.waypoints)):
            if (np.clip(point, self.limits.low, self.limits.high) != point).any():
                raise ValueError(f"the start or waypoint {list(point)} is outside [limits] low and high")
        return self

    @property
    def action_range(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """What the step limits allow, in a policy's units."""
        step = np.array([self.limits.step_metres] * 3 + [self.limits.step_radians] * 3)
        ends = [self.actions.from_arm(np.append(sign * step, sign > 0)) for sign in (-1, 1)]
        return tuple(np.minimum(*ends).tolist()), tuple(np.maximum(*ends).tolist())

    @property
    def topics(self) -> list[str]:
        return [topic for topic in dict.fromkeys(self.cameras.values()) if topic != BLANK]

    def observation(self, state: np.ndarray, frames: np.ndarray) -> Arrays:
        """The server's state, and a frame for each of `topics`, under the policy's keys."""
        named = dict(zip(AXES, state, strict=True))
        obs = {
            key: np.array([(named[one.of] * one.scale if one.of else 0) + one.offset for one in readings])
            for key, readings in self.state.items()
        }
        if (numbers := obs.pop(PI0_STATE, None)) is not None:
            from ctxrl.backends.openpi_keys import STATE, from_openpi

            obs |= from_openpi({STATE: np.pad(numbers, (0, PI0_STATE_SIZE - len(numbers)))})
        for key, topic in self.cameras.items():
            obs[key] = np.zeros_like(frames[0]) if topic == BLANK else frames[self.topics.index(topic)]
        return obs


def read_arm_config(path: Path) -> ArmConfig:
    return checked_arm_config(read_toml(path), str(path))


def checked_arm_config(content: Mapping[str, Any], source: str) -> ArmConfig:
    try:
        return ArmConfig.model_validate(content)
    except pydantic.ValidationError as invalid:
        error, reason = first_fault(invalid)
    if error["type"] == "extra_forbidden":
        tables: dict[str, type[Settings]] = {
            "limits": Limits,
            "timing": Timing,
            "episode": EpisodeSettings,
            "actions": Actions,
        }
        known = [f"{table}.{key}" for table, kind in tables.items() for key in kind.model_fields]
        known += [*ArmConfig.model_fields, *Waypoint.model_fields, *Reading.model_fields]
        reason = f"no such key; the nearest is {nearest(str(error['loc'][-1])[:200], known)}"
    where = ".".join(map(str, error["loc"]))
    raise UsageError(f"{f'bad {where} in ' if where else ''}{source}: {reason}")
