"""How a checkpoint's inputs and outputs were prepared in training. Its weights alone do not say."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from ctxrl.backends.policies.pi05 import lerobot
from ctxrl.backends.policies.pi05.files import read_map
from ctxrl.backends.policies.pi05.options import Normalisation, Options, PromptFormat
from ctxrl.backends.policies.pi05.statistics import Scaling, read_scalings
from ctxrl.backends.policies.specs import validated
from ctxrl.core.errors import UsageError, unknown
from ctxrl.core.settings import Settings

RECIPE_FILE = "ctxrl.json"

Model = Literal["pi05", "pi0"]
Fields = dict[str, Any]

_PI05: Fields = {"model": "pi05", "normalisation": "quantile"}
_PI05_LIBERO = _PI05 | {"prompt": "task", "horizon": 10}
_PI0_LIBERO: Fields = {"model": "pi0", "normalisation": "mean_std", "prompt": "task", "horizon": 50}
_LEROBOT = _PI05 | {"normalisation": "mean_std", "horizon": 50, "replan": 10, "resize": "torch"}
PRESETS: dict[str, Fields] = {
    "pi05_libero": _PI05_LIBERO,
    "pi05_base": _PI05 | {"prompt": "state", "horizon": 50},
    "pi0_libero": _PI0_LIBERO | {"relative": True},
    "rlinf_pi05_libero": _PI05_LIBERO | {"steps": 5},
    "rlinf_pi0_libero": _PI0_LIBERO | {"relative": True, "steps": 4},
    "lerobot_pi05_libero": _LEROBOT | {"prompt": "state"},
    "lerobot_pi05_libero_v044": _LEROBOT | {"prompt": "padded_state"},
}
# Published checkpoints, by the name of their repository or folder.
PUBLISHED = {
    "pi05_libero": "pi05_libero",
    "pi0_libero": "pi0_libero",
    "rlinf-pi05-libero-sft": "rlinf_pi05_libero",
    "rlinf-pi0-libero-spatial-object-goal-sft": "rlinf_pi0_libero",
    "rlinf-pi0-libero-long-sft": "rlinf_pi0_libero",
    "pi05_libero_finetuned": "lerobot_pi05_libero",
    "pi05_libero_finetuned_v044": "lerobot_pi05_libero_v044",
}
# LeRobot's conversions of openpi's checkpoints. Their config files hold LeRobot's defaults, and not how they
# were trained.
CONVERTED = {"pi05_libero_base": "pi05_libero", "pi05_libero": "pi05_libero"}
CONVERTED |= {"pi0_libero_base": "pi0_libero", "pi0_libero": "pi0_libero"}


class Recipe(Settings):
    model: Model
    prompt: PromptFormat
    token_limit: int = Field(ge=1)
    horizon: int = Field(ge=1, le=1000)
    replan: int = Field(ge=1)  # How many of the horizon's actions are executed.
    steps: int = Field(default=10, ge=1, le=100)
    mirror: bool = True
    # Left out when false, so that a policy's identity is what it was without the field.
    wrist_first: bool = Field(default=False, exclude_if=lambda first: not first)
    resize: Literal["pil", "torch"] = "pil"
    relative: bool = False  # The network predicts the action minus the state, except for the gripper.
    normalisation: Normalisation
    state: Scaling
    actions: Scaling

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.replan > self.horizon:
            raise ValueError(f"replan is {self.replan}, past the horizon of {self.horizon}")
        if self.model == "pi0" and self.prompt != "task":
            raise ValueError("Pi0 reads no state from its prompt, so prompt must be task")
        return self


def determine(folder: Path, source: str, model: Model, options: Options) -> Recipe:
    """The options come first, then a preset that is named, then the checkpoint's own files and name."""
    overrides = options.model_dump(exclude_none=True, include=set(Recipe.model_fields))
    fields = _described(folder, source, options) | overrides
    if fields.setdefault("model", model) != model:
        raise UsageError(
            f"the weights are those of {model}, but the preset or config is for {fields['model']}"
        )
    if model == "pi0":
        fields.setdefault("prompt", "task")
    if missing := [name for name in ("prompt", "normalisation", "horizon") if name not in fields]:
        presets = " or ".join(name for name, preset in PRESETS.items() if preset["model"] == model)
        raise UsageError(
            f"cannot determine the format of {source} ({', '.join(missing)}); "
            f"add ?preset= with {presets}, or set {'=, '.join(missing)}="
        )
    fields.setdefault("mirror", not options.convention)
    fields.setdefault("token_limit", 200 if model == "pi05" else 48)
    fields.setdefault("replan", min(5, fields["horizon"]))
    if options.stats or options.normalisation or "actions" not in fields:
        fields |= read_scalings(folder, options.stats, fields["normalisation"], fields.get("relative", False))
    return validated(Recipe, fields, f"bad format for {source}")


def _described(folder: Path, source: str, options: Options) -> Fields:
    config = read_map(folder / "config.json")
    if not lerobot.is_lerobot(config):
        return _by_preset_or_name(folder, source, options, config.get("action_horizon"))
    lerobot.require_supported(folder, config)
    cameras = lerobot.cameras(folder, config)
    fields: Fields = {"wrist_first": len(cameras) == 2 and lerobot.is_wrist(cameras[0])}
    name = _name(source)
    if options.preset or (folder / RECIPE_FILE).exists():
        return fields | _by_preset_or_name(folder, source, options, None)
    if name in CONVERTED:
        return fields | PRESETS[CONVERTED[name]]
    fields |= lerobot.described(folder, config, bool(options.normalisation))
    # LeRobot's own evaluation overrides the stored replanning, and its files do not tell of the padding.
    preset = PRESETS[PUBLISHED[name]] if "lerobot" in PUBLISHED.get(name, "") else {}
    return fields | {key: preset[key] for key in ("replan", "prompt") if key in preset}


def _by_preset_or_name(folder: Path, source: str, options: Options, horizon: object) -> Fields:
    """`horizon` is all of use that openpi's converter records."""
    if options.preset:
        if options.preset not in PRESETS:
            raise unknown("preset", options.preset, PRESETS)
        return _agreeing(options.preset, None if options.horizon else horizon)
    if (folder / RECIPE_FILE).exists():
        return validated(Recipe, read_map(folder / RECIPE_FILE), f"bad {folder / RECIPE_FILE}").model_dump()
    if preset := PUBLISHED.get(_name(source)):  # RLinf never reads the config beside its weights.
        return _agreeing(preset, None if options.horizon or "rlinf" in preset else horizon)
    return {"horizon": horizon} if isinstance(horizon, int) else {}


def _name(source: str) -> str:
    return Path(source.partition("@")[0]).name.lower().removesuffix("_pytorch")


def _agreeing(preset: str, horizon: object) -> Fields:
    expected = PRESETS[preset]["horizon"]
    if horizon not in (None, expected):
        raise UsageError(
            f"config.json gives a horizon of {horizon}, but the preset {preset} has {expected}; "
            "choose with horizon="
        )
    return dict(PRESETS[preset])
