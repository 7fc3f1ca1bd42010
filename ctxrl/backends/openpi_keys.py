"""LIBERO observations as the Pi0 family reads them."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from ctxrl.core.errors import UsageError
from ctxrl.core.protocols import Arrays

CAMERAS = {"agentview_image": "observation/image", "robot0_eye_in_hand_image": "observation/wrist_image"}
PROPRIOCEPTION = {"robot0_eef_pos": 3, "robot0_eef_quat": 4, "robot0_gripper_qpos": 2}
STATE = "observation/state"
OBS_KEYS = (*CAMERAS, *PROPRIOCEPTION)
STATE_SIZE, ACTION_SIZE, IMAGE_SIZE = 8, 7, 224
PIL_UNIT = 2**22  # PIL holds its filter's weights in fixed point.


def state_vector(obs: Arrays) -> np.ndarray:
    """[batch, 8]: position, axis-angle and fingers. The angle runs to 2π, so q and −q differ."""
    for key, size in PROPRIOCEPTION.items():
        if key not in obs or obs[key].shape[1:] != (size,):
            raise UsageError(f"the policy needs {size} numbers under {key}")
    position, quaternion, fingers = (obs[key].astype(np.float64) for key in PROPRIOCEPTION)
    sine = np.linalg.norm(quaternion[:, :3], axis=1, keepdims=True)
    rotation = quaternion[:, :3] / sine.clip(min=1e-12) * 2 * np.arctan2(sine, quaternion[:, 3:])
    return np.concatenate([position, rotation, fingers], axis=1)


def camera_frames(obs: Arrays) -> np.ndarray:
    """[batch, camera, height, width, 3]"""
    frames = [obs.get(key, np.empty(0)) for key in CAMERAS]
    for key, frame in zip(CAMERAS, frames, strict=True):
        if (
            frame.dtype != np.uint8
            or frame.shape[3:] != (3,)
            or frame.shape != frames[0].shape
            or not frame.size
        ):
            raise UsageError(
                f"the policy needs uint8 frames [height, width, 3] of one size; {key} is not one"
            )
    return np.stack(frames, axis=1)


def fit(frames: torch.Tensor, size: int, mirror: bool, like_pil: bool) -> torch.Tensor:
    """uint8 [..., height, width, 3] as float [..., 3, size, size] from 0 to 255, centred on black.

    openpi resizes with PIL, and LeRobot without smoothing or rounding. As two matrix products, either
    runs on the GPU and leaves the cores to the simulators.
    """
    pixels = (frames.flip(-2) if mirror else frames).movedim(-1, -3).double()
    shrink = max(pixels.shape[-2:]) / size
    for _ in range(2):  # Along the width, then along the height.
        length = pixels.shape[-1]
        fitted = max(1, int(length / shrink))
        if fitted != length:
            pixels = pixels @ _filter(length, fitted, like_pil, pixels.device)
            pixels = (pixels + 0.5).floor() if like_pil else pixels
        pixels = F.pad(pixels, ((size - fitted) // 2, (size - fitted + 1) // 2)).transpose(-1, -2)
    return pixels.float().contiguous()


@functools.lru_cache(8)
def _filter(length: int, fitted: int, like_pil: bool, device: torch.device) -> torch.Tensor:
    """[length, fitted]: a triangle round each output pixel's centre."""
    scale = length / fitted
    distance = np.abs(np.arange(length)[:, None] + 0.5 - (np.arange(fitted) + 0.5) * scale)
    weights = (1 - distance / (max(scale, 1) if like_pil else 1)).clip(min=0)
    weights /= weights.sum(axis=0)
    return torch.from_numpy(np.floor(weights * PIL_UNIT + 0.5) / PIL_UNIT if like_pil else weights).to(device)


def to_openpi(obs: Arrays, mirror: bool = True, state_size: int = STATE_SIZE) -> Arrays:
    """A batch under openpi's keys. Its LIBERO checkpoints saw renders turned by 180°: upright, mirrored."""
    pixels = fit(torch.from_numpy(camera_frames(obs)), IMAGE_SIZE, mirror, like_pil=True)
    frames = pixels.movedim(-3, -1).byte().numpy()
    return {STATE: state_vector(obs)[:, :state_size]} | {
        key: frames[:, number] for number, key in enumerate(CAMERAS.values())
    }


def from_openpi(request: Arrays) -> Arrays:
    """One observation under ctxrl's keys, whichever of the two sets it came under."""
    obs = {key: values for key, values in request.items() if not key.startswith("observation/")}
    for key, theirs in CAMERAS.items():
        if theirs in request:
            obs.setdefault(key, _as_frame(request[theirs], theirs)[:, ::-1])
    if STATE in request:
        if request[STATE].shape != (STATE_SIZE,):
            raise UsageError(f"{STATE} must hold {STATE_SIZE} numbers, not {list(request[STATE].shape)}")
        position, rotation, fingers = np.split(request[STATE].astype(np.float64), [3, 6])
        angle = np.linalg.norm(rotation)
        quaternion = np.append(rotation / 2 * np.sinc(angle / (2 * np.pi)), np.cos(angle / 2))
        obs = dict(zip(PROPRIOCEPTION, (position, quaternion, fingers), strict=True)) | obs
    return obs


def openpi_names(keys: Sequence[str]) -> list[str]:
    """The keys that a client of openpi's would use for these, where it has any."""
    return list(dict.fromkeys(STATE if key in PROPRIOCEPTION else CAMERAS.get(key, key) for key in keys))


def _as_frame(image: np.ndarray, key: str) -> np.ndarray:
    """openpi's server also takes floats from 0 to 1, and channels first."""
    if image.ndim != 3:
        raise UsageError(f"{key} must be one frame [height, width, 3], not {list(image.shape)}")
    if image.dtype.kind == "f":
        if image.size and not 0 <= image.min() <= image.max() <= 1:
            raise UsageError(f"{key} must be uint8, or floats from 0 to 1")
        image = (255 * image).astype(np.uint8)
    return np.moveaxis(image, 0, -1) if len(image) == 3 else image
