"""What a LeRobot checkpoint's own files say of how it runs. A setting that ctxrl cannot follow is refused."""

from pathlib import Path
from typing import Any

from ctxrl.backends.openpi_keys import IMAGE_SIZE, STATE_SIZE
from ctxrl.backends.policies.pi05.files import holds_adapter, read_map
from ctxrl.core.errors import UsageError

Fields = dict[str, Any]

PREPROCESSOR, POSTPROCESSOR = "policy_preprocessor.json", "policy_postprocessor.json"
MODES = {"QUANTILES": "quantile", "MEAN_STD": "mean_std", "MIN_MAX": "min_max"}
NAMES = {
    "chunk_size": "horizon",
    "n_action_steps": "replan",
    "num_inference_steps": "steps",
    "tokenizer_max_length": "token_limit",
}
# Settings that change the actions, with the one value of each that ctxrl runs.
FIXED = {
    "use_relative_actions": False,
    "use_visual_memory": False,
    "use_proprioceptive_memory": False,
    "use_peft": False,
    "n_obs_steps": 1,
    "min_period": 4e-3,
    "max_period": 4.0,
    "image_resolution": [IMAGE_SIZE, IMAGE_SIZE],
}
FOLLOWED_STEPS = {
    "rename_observations_processor",
    "to_batch_processor",
    "normalizer_processor",
    "unnormalizer_processor",
    "pi0_new_line_processor",
    "pi05_prepare_state_tokenizer_processor_step",
    "tokenizer_processor",
    "device_processor",
}
WRIST_MARKS = ("wrist", "image2", "eye_in_hand")


def is_lerobot(config: Fields) -> bool:
    return config.get("type") in ("pi05", "pi0")


def require_supported(folder: Path, config: Fields) -> None:
    """Whatever the preset: no option can make up for these."""
    for name, value in FIXED.items():
        if config.get(name) not in (None, value) and not (name == "use_peft" and holds_adapter(folder)):
            raise UsageError(
                f"{folder / 'config.json'} sets {name} to {config[name]}, which is not supported"
            )
    for file in (PREPROCESSOR, POSTPROCESSOR):
        for name, step in _steps(folder, file).items():
            if name not in FOLLOWED_STEPS and step["config"].get("enabled", True):
                raise UsageError(f"{folder / file} has the step {name}, which is not supported")


def described(folder: Path, config: Fields, normalisation_given: bool) -> Fields:
    fields = {ours: config[theirs] for theirs, ours in NAMES.items() if isinstance(config.get(theirs), int)}
    fields |= {
        "model": config["type"],
        "prompt": "state" if config["type"] == "pi05" else "task",
        "resize": "torch",
    }
    try:
        # The processor is what LeRobot runs.
        normaliser = _steps(folder, PREPROCESSOR).get("normalizer_processor", {"config": {}})
        modes = normaliser["config"].get("norm_map", config.get("normalization_mapping", {}))
        followed = modes.get("STATE") == modes.get("ACTION") and modes.get("VISUAL", "IDENTITY") == "IDENTITY"
        if followed and modes.get("ACTION") in MODES:
            fields["normalisation"] = MODES[modes["ACTION"]]
        elif modes and not normalisation_given:
            raise UsageError(f"the checkpoint's normalisation {modes} is not supported; set normalisation=")
        _require_libero_inputs(cameras(folder, config), config.get("input_features") or {})
    except (AttributeError, TypeError, KeyError) as error:
        raise UsageError(f"cannot read LeRobot's description in {folder}: {error!r}") from error
    return fields


def cameras(folder: Path, config: Fields) -> list[str]:
    """In the network's order, under the names that its training data gave them."""
    renaming = _steps(folder, PREPROCESSOR).get("rename_observations_processor", {"config": {}})
    sources = {new: old for old, new in (renaming["config"].get("rename_map") or {}).items()}
    slots = [
        key for key in config.get("input_features") or {} if ".images." in key and "empty_camera" not in key
    ]
    # LeRobot masks a slot that nothing fills. With two cameras renamed, that is each of the others.
    renamed = [key for key in slots if key in sources]
    return [sources.get(key, key) for key in (renamed if len(renamed) >= 2 else slots)]


def is_wrist(camera: str) -> bool:
    return any(mark in camera for mark in WRIST_MARKS)


def statistics_file(folder: Path) -> Path | None:
    """The one that its processor names, whatever else lies in the folder."""
    name = _steps(folder, PREPROCESSOR).get("normalizer_processor", {}).get("state_file")
    return folder / name if name else None


def _steps(folder: Path, file: str) -> dict[str, Fields]:
    try:
        return {
            step.get("registry_name") or step["class"]: {**step, "config": dict(step.get("config") or {})}
            for step in read_map(folder / file).get("steps", [])
        }
    except (AttributeError, TypeError, KeyError, ValueError) as error:
        raise UsageError(f"cannot read LeRobot's description in {folder / file}: {error!r}") from error


def _require_libero_inputs(names: list[str], features: Fields) -> None:
    state = features.get("observation.state", {"shape": [STATE_SIZE]})["shape"]
    # Without a mark on either, the first is the scene's, as in LIBERO's own order.
    if features and not (len(names) == 2 and not all(map(is_wrist, names)) and state == [STATE_SIZE]):
        raise UsageError(
            f"the checkpoint reads {', '.join(names)} and a state {state}, not LIBERO's scene camera, "
            "wrist camera and state [8]; to train it on LIBERO, give preset= and stats=STORE"
        )
