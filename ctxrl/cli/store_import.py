from pathlib import Path
from typing import Annotated, Any, Literal

from ctxrl.cli.inputs import expand_stdin
from ctxrl.cli.options import POSITIONAL, Prompt, Text
from ctxrl.core.settings import Settings, setting


class Options(Settings):
    files: Annotated[list[Text], POSITIONAL] = setting(
        [], "HDF5 files, or folders of them. - reads paths from standard input."
    )
    out: Path | None = setting(None, "Folder to write, or to resume. By default, a new one under runs/.")
    outcome: Literal["success", "failure"] | None = setting(
        None, "success or failure: how the episodes ended, where the file does not say."
    )
    task: Text | None = setting(None, "The task that was recorded, if the file's own name for it is wrong.")
    prompt: Prompt | None = setting(None, "Store this instead of the task's instruction.")
    split: Text | None = setting(None, "Take only this robomimic mask, such as train.")
    simulate: bool = setting(True, "Get outcomes and state observations by loading the stored states.")
    obs: Literal["state", "pixels"] = setting("state", "pixels also renders the stored states.")
    image_size: int = setting(256, "Side of each rendered frame, in pixels.", ge=16, le=1024)

    def unused(self) -> dict[str, str]:
        return {} if self.obs == "pixels" else {"image_size": "without --obs pixels"}


def run(options: Options) -> dict[str, Any]:
    """Make a store from LIBERO, robomimic or robosuite demonstrations."""
    from ctxrl.cli.importing import Import

    artifact = Import(expand_stdin(options.files), options).into(options.out)
    return {"path": str(artifact.path), **(artifact.manifest.results or {})}
