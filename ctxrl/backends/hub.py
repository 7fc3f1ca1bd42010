"""Models by their name on the Hugging Face hub: from its cache when they are there, and at a known commit."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ctxrl.core.errors import UsageError

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?")
LONGEST_TIMEOUT = 1_000_000  # Seconds.
TOKENIZER_FILES = ("tokenizer.json", "vocab.*", "*.model")
PROCESSOR_FILES = ("*processor_config.json",)


def cached(name: str) -> Path | None:
    """The cache's folder for `ORG/NAME[@REVISION]`, which may hold only some of the files. No network."""
    from huggingface_hub import constants

    # Every download asks here first. A longer timeout, which some sites set, overflows in the Hub's client.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, LONGEST_TIMEOUT)
    repository, _, revision = name.partition("@")
    root = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    reference = root / "refs" / (revision or "main")
    snapshot = (
        root / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision or "main")
    )
    return snapshot if snapshot.is_dir() else None


def pinned(name: str) -> str:
    """What loads the same files later, from any directory: a folder's whole path, or `ORG/NAME@COMMIT`."""
    if Path(name).exists():
        return os.path.normpath(Path(name).absolute())
    return f"{name.partition('@')[0]}@{snapshot.name}" if (snapshot := cached(name)) else name


def holds(folder: Path, patterns: Sequence[str]) -> bool:
    return any(found for pattern in patterns for found in folder.rglob(pattern))


def absolute(source: str) -> str:
    """A name is on the Hub only if it could not be a path from here."""
    if "://" in source or (HUB_ID.fullmatch(source) and not Path(source).exists() and not _in_folder(source)):
        return source
    return os.path.normpath(Path(source).expanduser().absolute())  # Links keep their names.


def _in_folder(source: str) -> bool:
    # A clone of LeRobot or RLinf here must not hide the Hub's organisation of that name.
    first = source.partition("/")[0]
    return first not in ("lerobot", "RLinf", "google") and Path(first).is_dir()


def locate(
    source: str, patterns: Sequence[str], what: str, is_whole: Callable[[Path], bool] | None = None
) -> Path:
    """A path that exists. From a Hub repository, only files that match `patterns` are downloaded.

    The Hub is not asked if its cache `is_whole`, which by default takes one such file.
    """
    if "://" in source:
        raise UsageError(f"cannot fetch {what} from {source}; download it, and give its path")
    if Path(source).is_absolute():
        if not Path(source).exists():
            raise UsageError(f"cannot read {what}: {source} does not exist")
        return Path(source)
    if (folder := cached(source)) and (is_whole(folder) if is_whole else holds(folder, patterns)):
        return folder
    import huggingface_hub

    huggingface_hub.logging.set_verbosity_error()
    if not os.isatty(2):
        huggingface_hub.utils.disable_progress_bars()
    repository, _, revision = source.partition("@")
    try:
        fetched = huggingface_hub.snapshot_download(
            repository, revision=revision or None, allow_patterns=list(patterns)
        )
    except Exception as error:  # The Hub and its HTTP client each have their own types.
        reason = str(error).strip().partition("\n")[0][:200]
        raise UsageError(f"cannot get {what} {source}, as a path or from the Hub: {reason}") from error
    return Path(str(fetched))


def load_pretrained[Loaded](
    what: str, name: str, needs: Sequence[str], load: Callable[[Any, dict[str, Any]], Loaded]
) -> Loaded:
    """Calls `load(transformers, arguments)`, where the arguments are for `from_pretrained`.

    A cached copy must hold one of `needs`: without its files, transformers would make up an empty tokenizer.
    """
    import huggingface_hub
    import transformers

    for library in (transformers, huggingface_hub):
        library.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    repository, _, revision = (name, "", "") if Path(name).exists() else name.partition("@")
    arguments = {"pretrained_model_name_or_path": repository, "revision": revision or "main"}
    try:
        if (snapshot := cached(name)) and holds(snapshot, needs):
            try:
                # By its folder: even with local_files_only, the Hub's client asks the network something.
                return load(transformers, {"pretrained_model_name_or_path": str(snapshot)})
            except OSError:  # Its download was cut short.
                pass
        return load(transformers, arguments)
    except (OSError, ValueError, ImportError) as error:
        raise UsageError(f"cannot load {what} {name!r}: {str(error).strip().splitlines()[0]}") from error
