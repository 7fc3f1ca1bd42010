"""Write one self-contained page about an artifact."""

import os
from pathlib import Path
from typing import Any

from ctxrl.core.errors import UsageError
from ctxrl.core.files import write_text
from ctxrl.datasets.artifact import Artifact
from ctxrl.pipeline.commands import PAGE, ReportOptions
from ctxrl.reports.artifact import artifact_page
from ctxrl.reports.demo import demo_page

SIGNATURE = b'<meta name="generator" content="ctxrl">'


def report(options: ReportOptions) -> dict[str, Any]:
    artifact = Artifact.open(options.artifact)
    path = (options.out or artifact.path).expanduser().resolve()
    path = path / PAGE if path.is_dir() else path
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"a report is a web page, so --out must end in .html, and {path.name} does not")
    if path.exists() and path != artifact.path / PAGE and not _is_page(path):
        raise UsageError(f"{path} exists and is not a ctxrl report; choose another --out")
    if path.parent.exists() and not os.access(path.parent, os.W_OK):
        raise UsageError(f"cannot write to {path.parent}; name another place with --out")

    if artifact.manifest.kind == "demo":
        write_text(path, demo_page(artifact.require("demo").path, options.videos))
    else:
        write_text(path, artifact_page(artifact, options.videos))
    return {"path": str(path)}


def _is_page(path: Path) -> bool:
    with path.open("rb") as file:
        return SIGNATURE in file.read(200)
