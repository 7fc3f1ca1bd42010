import os
from pathlib import Path
from typing import Annotated, Any

from ctxrl.cli.inputs import one_input
from ctxrl.cli.options import POSITIONAL, Text
from ctxrl.core.errors import UsageError
from ctxrl.core.settings import Settings, setting

PAGE = "report.html"
SIGNATURE = b'<meta name="generator" content="ctxrl">'


class Options(Settings):
    artifact: Annotated[Text | None, POSITIONAL] = setting(
        None, "Any artifact. - reads its path from standard input."
    )
    out: Path | None = setting(None, f"The file to write. By default, {PAGE} in the artifact.")
    videos: int = setting(4, "Most episodes to show as videos.", ge=0, le=100)


def run(options: Options) -> dict[str, Any]:
    """Write one self-contained page about an artifact."""
    from ctxrl.core.files import write_text
    from ctxrl.datasets.artifact import Artifact

    if not options.artifact:
        raise UsageError("name an artifact, or - to read its path from standard input")
    artifact = Artifact.open(one_input(options.artifact))
    path = (options.out or artifact.path).expanduser().resolve()
    path = path / PAGE if path.is_dir() else path
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"a report is a web page, so --out must end in .html, and {path.name} does not")
    if path.exists() and path != artifact.path / PAGE and not _is_page(path):
        raise UsageError(f"{path} exists and is not a ctxrl report; choose another --out")
    if path.parent.exists() and not os.access(path.parent, os.W_OK):
        raise UsageError(f"cannot write to {path.parent}; name another place with --out")

    from ctxrl.cli.pages.artifact import artifact_page
    from ctxrl.cli.pages.demo import demo_page

    if artifact.manifest.kind == "demo":
        write_text(path, demo_page(artifact.require("demo").path, options.videos))
    else:
        write_text(path, artifact_page(artifact, options.videos))
    return {"path": str(path)}


def _is_page(path: Path) -> bool:
    with path.open("rb") as file:
        return SIGNATURE in file.read(200)
