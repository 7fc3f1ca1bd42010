"""Files of start states, in whichever form a copy of LIBERO or a user keeps them."""

import io
import zipfile
from pathlib import Path

import numpy as np

from ctxrl.core.errors import UsageError
from ctxrl.core.utils.pickles import load_arrays

SUFFIXES = (".npy", ".pruned_init", ".pruned_init.npz", ".init")


def read(path: Path) -> np.ndarray:
    """[starts, state]. Upstream saved its arrays with torch, and the LIBERO-PRO package converted them."""
    path = path if path.exists() else path.with_name(f"{path.name}.npz")
    try:
        if path.suffix in (".npy", ".npz"):
            saved = np.load(path)
            states = saved if isinstance(saved, np.ndarray) else saved["states"]
        else:
            with zipfile.ZipFile(path) as archive:
                (pickled,) = (name for name in archive.namelist() if name.endswith("data.pkl"))
                states = load_arrays(archive.read(pickled))
        states = np.array(states, float)
    except (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise UsageError(f"cannot read the start states in {path}: {error}") from error
    if states.ndim != 2 or not states.size or not np.isfinite(states).all():
        raise UsageError(f"{path} must hold a table of finite numbers, with a row for each start state")
    return states


def beside(task_file: Path) -> bytes:
    """A task's own, if any, as an .npy file. They lie next to it, or where LIBERO's checkout keeps them."""
    folder = task_file.absolute().parent
    places = [
        folder,
        *([folder.parents[1] / "init_files" / folder.name] if folder.parent.name == "bddl_files" else []),
    ]
    for path in (place / (task_file.stem + suffix) for place in places for suffix in SUFFIXES):
        if path.exists():
            np.save(content := io.BytesIO(), read(path))
            return content.getvalue()
    return b""
