"""What all settings share. Each method keeps its own in a file without torch, so that `--help` is quick."""

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

Count = Annotated[int, Field(ge=1, le=1_000_000)]
SmallCount = Annotated[int, Field(ge=1, le=1000)]
Width = Annotated[int, Field(ge=8, le=8192)]
Depth = Annotated[int, Field(ge=1, le=16)]

NO_ENCODER, THUMBNAIL = "none", "thumbnail"
ENCODER_HELP = (
    f"Hub name or folder, to encode frames. {THUMBNAIL} only shrinks them; {NO_ENCODER} reads the state."
)


def setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
    section: ClassVar[str] = "Other options"  # The heading of its own fields in --help.

    def unused(self) -> dict[str, str]:
        """The settings that would have no effect, each with why."""
        return {}


class VisionSettings(Settings):
    section = "Observations"

    image_encoder: str = setting("microsoft/resnet-18", ENCODER_HELP, min_length=1)


class VlmSettings(Settings):
    section = "Vision-language models"

    vlm_images: SmallCount = setting(16, "Most images in one request. Frames beyond that are tiled.")
    vlm_timeout: float = setting(120, "Seconds to wait for a server's reply.", gt=0, le=3600)
    vlm_tokens: Count | None = setting(
        None, "Most tokens in a reply, thinking included: by default 4096, or 256 for hf."
    )


def unused_vlm_settings(*models: str | None) -> dict[str, str]:
    asked = any(model not in (None, "offline") for model in models)
    return {} if asked else dict.fromkeys(VlmSettings.model_fields, "without a VLM")


def first_fault(invalid: ValidationError) -> tuple[ErrorDetails, str]:
    """With its reason, worded to follow a colon."""
    error = invalid.errors()[0]
    reason = error["msg"].removeprefix("Value error, ")
    return error, reason if error["type"] == "value_error" else reason[0].lower() + reason[1:]
