"""The arm as an environment: paced, limited, and never moved on an old picture."""

import logging
import math
import time
from typing import Any

import numpy as np
from PIL import Image

from ctxrl.backends.robots.widowx import wire
from ctxrl.backends.robots.widowx.config import AXES, HERTZ, ArmConfig
from ctxrl.backends.robots.widowx.guard import Guard
from ctxrl.backends.robots.widowx.link import Link
from ctxrl.core.errors import CtxrlError, UsageError
from ctxrl.core.protocols import Arrays, View

log = logging.getLogger(__name__)

LATE = 1.1  # Periods.
POLLING_SECONDS = 0.03  # A frame of a common camera.


class Arm:
    """A step goes out every period. The cameras are read `look_ahead` before the next, for the policy."""

    def __init__(self, link: Link, config: ArmConfig, view: View) -> None:
        self._link, self.config, self._image_size = link, config, view.image_size
        self.init_state = self._state = np.zeros(len(AXES))
        self.guard = Guard(config.limits, self._state)
        self._initialised, self._speed = False, 1.0
        self._pictures: set[int] = set()  # Hashes of this episode's frames.
        self._sent: list[float] = []  # When each of its steps went out.
        self._looked = 0.0

    def connect(self) -> None:
        self._link.connect()

    def home(self) -> None:
        seconds = self.config.timing.home
        if not self._initialised:
            payload = {"env_params": server_parameters(self.config), "image_size": self._image_size}
            if self._link.act("init", payload, seconds, tolerated=wire.NOT_INITIALISED) != wire.SUCCESS:
                self._read()  # Its state will say why.
            self._initialised = True
        self._link.act("reset", {}, seconds)

    def reset(self, seed: int, official_start: int | None) -> Arrays:
        self._pictures, self._sent = set(), []
        self._look()  # Only a second, different picture shows that the cameras are live.
        obs = self._look()
        self.init_state, self.guard = self._state, Guard(self.config.limits, self._state)
        self._require_start()
        return obs

    def admit(self, action: np.ndarray) -> np.ndarray:
        return self.config.actions.from_arm(self._when_due(action))

    def step(self, action: np.ndarray, observe: bool) -> tuple[Arrays, bool]:
        """It always looks: that is what shows a frozen camera or a blocked arm."""
        command = self._when_due(action)
        self._sent.append(time.monotonic())
        self._send(command)
        self._wait(1 / HERTZ - self.config.timing.look_ahead)
        obs = self._look()
        self.guard.require_following(self._state)
        return obs, False

    def rest(self) -> Arrays:
        late = int((np.diff(self._sent) > LATE / HERTZ).sum())
        if late:
            log.warning(
                "%d of %d steps were late: the cameras and the policy took longer than [timing] look_ahead",
                late,
                len(self._sent),
            )
        self._wait(2 / HERTZ)
        return self._look()

    def state(self) -> np.ndarray:
        return self._state

    def render(self, state: np.ndarray) -> np.ndarray:
        raise UsageError("a real arm's states cannot be rendered; its episodes hold their frames")

    def close(self) -> None:
        self._link.close()

    def _require_start(self) -> None:
        self.guard.require_inside()

    def _send(self, command: np.ndarray) -> None:
        self.guard.advance(command)
        self._link.act("step_action", {"action": command, "blocking": False}, self.config.timing.reply)

    def _when_due(self, action: np.ndarray) -> np.ndarray:
        if action.shape != (size := len(self.config.actions.order),):
            raise UsageError(
                f"the policy's actions have {action.size} numbers, but [actions] order has {size}"
            )
        command = self.guard.limit(self.config.actions.to_arm(action))
        self._wait(1 / HERTZ)
        if (age := time.monotonic() - self._looked) > self.config.timing.stale:
            raise CtxrlError(
                f"the picture is stale: the cameras and the policy took {age:.1f} s, "
                f"and [timing] stale allows {self.config.timing.stale:g}"
            )
        return command

    def _wait(self, seconds: float) -> None:
        """Until that long after the last step. So a late step delays the rest, and none hurries after it."""
        if self._sent:
            time.sleep(max(0, self._sent[-1] + seconds / self._speed - time.monotonic()))

    def _look(self) -> Arrays:
        """The server stamps no frame. But a live sensor's noise never repeats, so a repeat is an old one."""
        deadline = time.monotonic() + self.config.timing.frozen
        while True:
            self._looked = time.monotonic()
            self._state, frames = self._read()
            pictures = {
                hash((topic, frame.tobytes())): topic
                for topic, frame in zip(self.config.topics, frames, strict=True)
            }
            repeated = [topic for picture, topic in pictures.items() if picture in self._pictures]
            self._pictures.update(pictures)
            if not repeated:
                return self.config.observation(self._state, self._resized(frames))
            if time.monotonic() > deadline:
                raise CtxrlError(
                    f"the camera {repeated[0]} is frozen: no new frame in {self.config.timing.frozen:g} s"
                )
            time.sleep(POLLING_SECONDS)

    def _read(self) -> tuple[np.ndarray, np.ndarray]:
        """The state, and uint8 frames [camera, side, side, 3]."""
        reply, name = self._link.observe(self.config.timing.reply), self._link.name
        state, image, speed = reply.get("state"), reply.get("image"), reply.get(wire.SPEED)
        # Taken from every reply, so that a real server on a stand-in's old address gets real time.
        self._speed = speed if isinstance(speed, float) and speed > 1 else 1.0
        if isinstance(state, dict):
            raise UsageError(
                f"{name} answers, but its state is empty, so it drives no arm: its server runs with --test, "
                "or has not been initialised by 'ctxrl widowx home'"
            )
        if not (isinstance(state, np.ndarray) and state.shape == (len(AXES),) and np.isfinite(state).all()):
            raise CtxrlError(f"the state from {name} is not {len(AXES)} finite numbers")
        cameras = len(self.config.topics)
        side = math.isqrt(image.shape[-1] // 3) if isinstance(image, np.ndarray) and image.ndim else 0
        if not (side and isinstance(image, np.ndarray) and image.shape == (cameras, 3 * side**2)):
            raise CtxrlError(
                f"{name} does not send square frames from {cameras} cameras; "
                "'ctxrl widowx home' with the same --arm sets them up"
            )
        if not 0 <= image.min() <= image.max() <= 1:
            raise CtxrlError(f"the frames from {name} are not numbers from 0 to 1")
        frames = (image * 255 + 0.5).astype(np.uint8).reshape(cameras, 3, side, side)
        return state.astype(np.float64), frames.transpose(0, 2, 3, 1)

    def _resized(self, frames: np.ndarray) -> np.ndarray:
        """A server that was set up before keeps the size that it was given then."""
        size = self._image_size, self._image_size
        return np.array([Image.fromarray(frame).resize(size, Image.Resampling.BILINEAR) for frame in frames])


class DryArm(Arm):
    """Looks through the real cameras, and prints each step in place of sending it."""

    def _require_start(self) -> None:
        """It may be anywhere, since it is not sent home."""

    def _send(self, command: np.ndarray) -> None:
        if len(self._sent) == 1:
            log.info("step%s   (metres and radians)", "".join(f"{axis:>9}" for axis in AXES))
        numbers = "".join(f"{value:+9.4f}" for value in command[:6])
        log.info("%4d%s%9s", len(self._sent), numbers, "open" if command[6] else "closed")


def server_parameters(config: ArmConfig) -> dict[str, Any]:
    """In plain lists: the server compares them with the last, to decide whether to start afresh."""
    return {
        "fix_zangle": 0.1,
        "move_duration": 1 / HERTZ,
        "adaptive_wait": True,
        "move_to_rand_start_freq": 1,
        "override_workspace_boundaries": [[*config.limits.low, -1.57, 0], [*config.limits.high, 1.57, 0]],
        "action_clipping": "xyz",
        "catch_environment_except": False,
        "start_state": [*config.episode.start, 0, 0, 0, 1],
        "skip_move_to_neutral": False,
        "return_full_image": False,
        "camera_topics": [{"name": topic} for topic in config.topics],
    }
