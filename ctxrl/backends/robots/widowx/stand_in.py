"""A stand-in for the arm and its server, on loopback: an obedient gripper, and a red disc."""

import io
import json
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import zmq
from PIL import Image, ImageDraw
from scipy.spatial.transform import Rotation

from ctxrl.backends.robots.widowx import wire
from ctxrl.backends.robots.widowx.arm import server_parameters
from ctxrl.backends.robots.widowx.config import ArmConfig
from ctxrl.core.errors import BusyError

DISC, DISC_RADIUS = np.array([0.36, 0.1, 0.0]), 0.025  # Metres.
STOCK_STEP = np.array([0.05] * 3 + [0.25] * 3)
NEUTRAL = np.array([0.25, 0, 0.2, 0, 0, 0, 1])  # Made up: the real one is given as joint angles.
STALE_SECONDS = 1.2  # By default, too old to act on, but not yet a timeout.


class StandIn:
    """A fault sets in after `fault_after` steps, and lasts until the next `init`."""

    def __init__(
        self,
        port: int = 0,
        speed: float = 1.0,
        fault: str | None = None,
        fault_after: int = 0,
        on_command: Callable[[dict[str, Any]], object] = lambda command: None,
    ) -> None:
        self._speed, self._fault, self._fault_after, self._on_command = speed, fault, fault_after, on_command
        self._parameters, self._side = server_parameters(ArmConfig()), 256
        self._steps, self._struck, self._noise = 0, False, np.random.default_rng(0)
        self._image = np.empty(0)
        self._go_home()
        # Like the real server's REP, but free to leave a request unanswered.
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        self._socket.setsockopt(zmq.LINGER, 0)
        self._socket.setsockopt(zmq.MAXMSGSIZE, 1 << 20)
        try:
            self._socket.bind(f"tcp://127.0.0.1:{port or '*'}")
        except zmq.ZMQError as error:
            self._socket.close()
            raise BusyError(f"cannot listen on port {port}: {error.strerror}") from None
        self.url: str = self._socket.getsockopt_string(zmq.LAST_ENDPOINT).replace("tcp", "widowx", 1)

    def serve(self, stop: threading.Event) -> None:
        with self._socket:
            while not stop.is_set():
                if self._socket.poll(50):
                    *sender, frame = self._socket.recv_multipart()
                    try:
                        reply = self.answer(wire.unpack(frame))
                    except (wire.BadMessageError, LookupError, TypeError, ValueError):
                        reply = {"success": False, "message": "Invalid payload"}
                    if reply is not None:
                        self._socket.send_multipart([*sender, wire.pack(reply)])

    def answer(self, request: dict[str, Any]) -> dict[str, Any] | None:
        if request["type"] == "hash":
            port = int(self.url.rpartition(":")[2])
            config = {
                "port_number": port,
                "action_keys": wire.ACTION_KEYS,
                "observation_keys": wire.OBSERVATION_KEYS,
            }
            config |= {"broadcast_port": port + 1, "version": "0.0.1"}
            return {"success": True, "payload": json.dumps(config, separators=(",", ":"))}
        if request["type"] == "obs":
            return self._rebuild() if self._suffers("silent-camera") else self._observe()
        key, payload = request["key"], request["payload"]
        action = {"action": payload["action"].tolist()} if key == "step_action" else {}
        self._on_command({"time": time.monotonic(), "key": key, **action})
        if key == "init":
            self._fault = None if self._struck else self._fault
            if payload["env_params"] != self._parameters:
                self._parameters, self._side = payload["env_params"], min(payload["image_size"], 1024)
        if key in ("init", "reset"):
            self._go_home()
            return {"status": wire.SUCCESS}
        if key != "step_action" or self._suffers("refusal"):
            return {"status": wire.EXECUTION_FAILURE}
        if self._suffers("overload"):
            return self._rebuild()
        silent = self._suffers("silence")
        self._step(payload["action"])
        return None if silent else {"status": wire.SUCCESS}

    def _suffers(self, fault: str) -> bool:
        suffers = self._fault == fault and self._steps >= self._fault_after
        self._struck |= suffers
        return suffers

    def _rebuild(self) -> dict[str, Any] | None:
        """As the real server after any exception: no reply, an open gripper, and the neutral pose."""
        self._on_command({"time": time.monotonic(), "key": "rebuild"})
        self._state = NEUTRAL.copy()
        return None

    def _go_home(self) -> None:
        self._state = np.array(self._parameters["start_state"], float)

    def _step(self, action: np.ndarray) -> None:
        if not self._suffers("blocked"):
            low, high = (corner[:3] for corner in self._parameters["override_workspace_boundaries"])
            move, turn = np.split(action[:6].clip(-STOCK_STEP, STOCK_STEP), 2)
            turned = Rotation.from_euler("xyz", turn) * Rotation.from_euler("xyz", self._state[3:6])
            position = (self._state[:3] + move).clip(low, high)
            self._state = np.array([*position, *turned.as_euler("xyz"), action[6].clip(0, 1)])
        self._steps += 1

    def _observe(self) -> dict[str, Any]:
        if self._suffers("stale-camera"):
            time.sleep(STALE_SECONDS)
        cameras = range(len(self._parameters["camera_topics"]))
        frames = np.stack([self._picture(from_above=camera % 2 == 0) for camera in cameras])
        frames[:, :4] += self._noise.integers(0, 4, frames[:, :4].shape, np.uint8)  # As a live sensor has.
        if not (self._image.size and self._suffers("frozen-camera")):
            self._image = frames.transpose(0, 3, 1, 2).reshape(len(frames), -1).astype(np.float32) / 255
        jpeg = io.BytesIO()
        Image.fromarray(frames[0, ..., ::-1]).save(jpeg, "JPEG")  # The real one swaps red and blue too.
        state = self._state * np.nan if self._suffers("nan-state") else self._state
        return {"image": self._image, "state": state, "full_image": jpeg.getvalue(), wire.SPEED: self._speed}

    def _picture(self, from_above: bool) -> np.ndarray:
        """From above, forward is up and a higher gripper is larger. Otherwise, it is seen from the base."""
        picture = Image.new("RGB", (self._side, self._side), (200, 185, 160))
        draw, scale = ImageDraw.Draw(picture), self._side / 0.5

        def spot(point: np.ndarray, radius: float, colour: tuple[int, int, int]) -> None:
            centre = np.array([0.3 - point[1], 0.5 - point[0] if from_above else 0.3 - point[2]])
            draw.ellipse([*scale * (centre - radius), *scale * (centre + radius)], colour)

        spot(DISC, DISC_RADIUS, (210, 30, 30))
        for side in (-1, 1):
            finger = self._state[:3] + np.array([0, side * (0.008 + 0.014 * self._state[6]), 0])
            spot(finger, 0.007 + from_above * 0.04 * max(0, finger[2]), (30, 30, 30))
        return np.array(picture)
