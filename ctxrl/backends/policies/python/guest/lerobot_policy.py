"""A LeRobot checkpoint as a Python policy. LeRobot's own code and saved processors do all the work."""

from __future__ import annotations

import copy
import functools
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors

IMAGES, STATE, SCENE = "observation.images.", "observation.state", "observation.environment_state"
WRIST = "robot0_eye_in_hand_image"
# As LeRobot's LIBERO datasets name the cameras. Their frames are mirrored, and their state has 8 numbers.
LIBERO_CAMERAS = {"image": "agentview_image", "image2": WRIST, "wrist_image": WRIST}
LIBERO_STATE = ("robot0_eef_pos", "robot0_eef_quat", "robot0_gripper_qpos")
CLONING_BATCH = 32


def load(folder: str) -> Chunked:
    model, *processors = _shared_parts(folder)
    config = model.config
    every_step = config.n_obs_steps > 1 or getattr(config, "temporal_ensemble_coeff", None) is not None
    kind = Stepwise if every_step or config.type == "diffusion" else Chunked
    return kind(folder, model, *processors)


@functools.cache
def _shared_parts(folder: str) -> tuple[Any, Any, Any]:
    config = PreTrainedConfig.from_pretrained(folder)
    config.device = "cuda" if torch.cuda.is_available() else "cpu"
    if hasattr(config, "pretrained_backbone_weights"):  # They would be downloaded, only to be replaced.
        config.pretrained_backbone_weights = None
    model = get_policy_class(config.type).from_pretrained(folder, config=config, strict=True)
    on_device = {"device_processor": {"device": config.device}}
    return model, *make_pre_post_processors(config, folder, preprocessor_overrides=on_device)


class Chunked:
    """For a policy that looks once for each chunk of actions."""

    cloning_batch = CLONING_BATCH

    def __init__(self, folder: str, model: Any, before: Any, after: Any) -> None:
        self._model, self._before, self._after, config = model, before, after, model.config
        steps = json.loads(Path(folder, "policy_preprocessor.json").read_text())["steps"]
        renames = {
            new: old for step in steps for old, new in step.get("config", {}).get("rename_map", {}).items()
        }
        self._shapes = {renames.get(name, name): each.shape for name, each in config.input_features.items()}
        cameras = [name for name in self._shapes if name.startswith(IMAGES) and "empty_camera" not in name]
        if config.type == "smolvla":  # Its base has three cameras, of which a dataset may have filled fewer.
            cameras = [name for name in cameras if name in renames.values()] or cameras
        names = [name.removeprefix(IMAGES) for name in cameras]
        self._is_libero = bool(names) and set(names) <= set(LIBERO_CAMERAS) and self._shapes[STATE] == (8,)
        keys = [LIBERO_CAMERAS[name] if self._is_libero else f"{name}_image" for name in names]
        self._cameras = dict(zip(cameras, keys))
        self.obs = "pixels" if cameras else "state"
        self.image_size = self._shapes[cameras[0]][1] if cameras else None
        self.obs_keys = None if SCENE in self._shapes else [*keys, "robot*", "agent_pos*"]
        self.action_convention = "libero" if self._is_libero else None
        self.horizon, self.cloning_rate = len(config.action_delta_indices), config.optimizer_lr
        if config.type == "smolvla":
            self.noise_shape = config.chunk_size, config.max_action_dim

    def infer(self, obs: dict[str, Any], **given: np.ndarray) -> dict[str, Any]:
        noise = {name: values[None] for name, values in given.items()}
        return {"actions": self.infer_batch(_as_batch(obs), **noise)["actions"][0]}

    @torch.no_grad()
    def infer_batch(self, obs: dict[str, Any], **given: np.ndarray) -> dict[str, Any]:
        config = self._model.config
        noise = {name: torch.tensor(values, device=config.device) for name, values in given.items()}
        chunks = self._model.eval().predict_action_chunk(self._before(self._features(obs)), **noise)
        return {"actions": self._after(chunks[:, : config.n_action_steps])}

    def parameters(self) -> Any:
        return self._model.parameters()

    def cloning_loss(self, obs: dict[str, Any], actions: np.ndarray) -> torch.Tensor:
        return self._loss(self._features(obs), actions)

    def save_pretrained(self, folder: str) -> None:
        for part in (self._model, self._before, self._after):
            part.save_pretrained(folder)

    def _loss(self, features: dict[str, Any], actions: np.ndarray) -> torch.Tensor:
        targets = {
            "action": torch.tensor(actions),
            "action_is_pad": torch.zeros(actions.shape[:2], dtype=torch.bool),
        }
        for module in self._model.train().modules():
            if isinstance(module, torch.nn.BatchNorm2d):  # Its statistics are not among the saved weights.
                module.eval()
        return self._model(self._before(features | targets))[0]

    def _features(self, obs: dict[str, Any]) -> dict[str, Any]:
        """As `store export` lays observations out, or else as LeRobot's LIBERO datasets do."""
        features = {
            name: self._frames(obs[key], self._shapes[name][1:]) for name, key in self._cameras.items()
        }
        vectors = sorted(
            key for key in obs if key != "prompt" and "/" not in key and not key.endswith("_image")
        )
        own = [key for key in vectors if key.startswith("robot") or key == "agent_pos"]
        for name, keys in ((STATE, own), (SCENE, [key for key in vectors if key not in own])):
            if name in self._shapes:
                parts = _libero_state(obs) if self._is_libero else [obs[key] for key in keys]
                width, wanted = sum(part.shape[1] for part in parts), self._shapes[name][0]
                if width != wanted:
                    raise ValueError(f"its {name} has {wanted} numbers, but the task's {keys} have {width}")
                features[name] = torch.tensor(np.hstack(parts), dtype=torch.float32)
        return features | {"task": obs["prompt"]}

    def _frames(self, frames: np.ndarray, size: tuple[int, int]) -> torch.Tensor:
        pixels = torch.tensor(frames, device=self._model.config.device).permute(0, 3, 1, 2).contiguous() / 255
        pixels = pixels.flip(3) if self._is_libero else pixels
        if pixels.shape[2:] == tuple(size):
            return pixels
        return torch.nn.functional.interpolate(pixels, size, mode="bilinear", antialias=True)


class Stepwise(Chunked):
    """For one that remembers earlier steps. Copies share the weights, and each has its own queues."""

    def __init__(self, folder: str, model: Any, *processors: Any) -> None:
        super().__init__(folder, copy.copy(model), *copy.deepcopy(processors))
        if hasattr(model, "temporal_ensembler"):
            self._model.temporal_ensembler = copy.deepcopy(model.temporal_ensembler)
        self.history = model.config.n_obs_steps - 1
        self.horizon -= self.history

    def reset(self) -> None:
        for part in (self._model, self._before, self._after):
            part.reset()

    @torch.no_grad()
    def infer(self, obs: dict[str, Any], **given: np.ndarray) -> dict[str, Any]:
        return {
            "actions": self._after(
                self._model.eval().select_action(self._before(self._features(_as_batch(obs))))
            )
        }

    def cloning_loss(self, obs: dict[str, Any], actions: np.ndarray) -> torch.Tensor:
        if self._model.config.type != "diffusion":
            return super().cloning_loss(obs, actions)
        earlier = [
            {key: obs.get(f"{key}/-{back}", obs[key]) for key in obs} for back in range(self.history, 0, -1)
        ]
        steps = [self._features(each) for each in (*earlier, obs)]
        stacked = {
            name: torch.stack([step[name] for step in steps], 1) for name in steps[0] if name != "task"
        }
        # Its plan begins at the oldest observation, but the actions before the newest are never executed.
        return self._loss(stacked, np.pad(actions, ((0, 0), (self.history, 0), (0, 0)), "edge"))


def _as_batch(obs: dict[str, Any]) -> dict[str, Any]:
    return {key: [value] if key == "prompt" else value[None] for key, value in obs.items()}


def _libero_state(obs: dict[str, Any]) -> list[np.ndarray]:
    position, quaternion, fingers = (obs[key] for key in LIBERO_STATE)
    sine = np.linalg.norm(quaternion[:, :3], axis=1, keepdims=True)
    return [
        position,
        quaternion[:, :3] / sine.clip(min=1e-12) * 2 * np.arctan2(sine, quaternion[:, 3:]),
        fingers,
    ]
