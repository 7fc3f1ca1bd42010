"""From a spec to a running policy. None of its code runs before it is known to be what the user named."""

import shlex
from dataclasses import replace
from pathlib import Path

from ctxrl.backends import hub
from ctxrl.backends.policies.python import guest
from ctxrl.backends.policies.python.link import Link, ObjectLink, ProcessLink
from ctxrl.backends.policies.python.policy import PythonPolicy
from ctxrl.backends.policies.python.spec import LEROBOT, OBJECT, Spec, objects
from ctxrl.backends.policies.python.trust import is_trusted, trust
from ctxrl.core.errors import UsageError
from ctxrl.core.files import digest_of, read_json

LEROBOT_TYPES = ("act", "diffusion", "smolvla")
LEROBOT_FILES = ("config.json", "policy_*processor*", "model*.safetensors", "model.safetensors.index.json")
LEROBOT_ADAPTER = Path(guest.__file__).with_name("lerobot_policy.py")


def open_policy(text: str, device: str, named: bool) -> PythonPolicy:
    """`named` means that the user gave this spec just now. Otherwise it comes from an artifact."""
    spec = Spec.parse(text)
    if spec.source == OBJECT:
        if spec.name not in objects:
            raise UsageError(f"this policy was a Python object ({spec.name}); pass it again as policy=")
        return PythonPolicy(spec, ObjectLink(spec.name, objects[spec.name]))
    if not (named or is_trusted(spec.code)):
        raise _untrusted(spec, "runs code that you have not named")
    link: Link = ProcessLink(spec.source, spec.interpreter, device)
    if spec.prefix == LEROBOT:
        folder = _checkpoint(spec.source)
        files = sorted({file for pattern in LEROBOT_FILES for file in folder.glob(pattern)})
        spec = replace(spec, source=hub.pinned(spec.source))
        code = {"file": str(LEROBOT_ADAPTER), "module": None, "name": "load", "arguments": [str(folder)]}
    else:
        module = None if Path(spec.source).is_absolute() else spec.source
        link.name = link.call("locate", module=module, folder=spec.options.path) if module else spec.source
        files, code = (
            [Path(link.name)],
            {"file": link.name, "module": module, "name": spec.name, "arguments": []},
        )
    try:
        digest = digest_of(files)
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error
    if named:
        trust(spec.code)
        trust(spec.code, digest)
    elif digest != spec.options.sha256 or not is_trusted(spec.code, digest):
        raise _untrusted(spec, "has changed since it was named")
    link.call("load", **code)
    return PythonPolicy(spec.updated(sha256=digest), link)


def open_saved(directory: Path, device: str, code: str | None) -> PythonPolicy:
    """`code` is a spec that the user gave, to stand for the one that was saved."""
    description = read_json(directory / "policy.json")
    text = description["spec"]
    if code:
        saved, given = Spec.parse(text).options, Spec.parse(code)
        kept = saved.model_dump(include={"convention", "obs", "image_size"})
        text = str(given.updated(**kept | given.options.model_dump(exclude_none=True)))
    policy = open_policy(text, device, named=bool(code))
    policy.restore(directory, description)
    return policy


def _untrusted(spec: Spec, reason: str) -> UsageError:
    quoted = shlex.quote(str(spec.updated(sha256=None)))  # It is the artifact's text, and may be pasted.
    return UsageError(f"this artifact's policy {reason}; if you trust it, give --policy {quoted}")


def _checkpoint(source: str) -> Path:
    found = hub.locate(
        source, LEROBOT_FILES, "the checkpoint", lambda folder: hub.holds(folder, LEROBOT_FILES[2:])
    )
    # LeRobot's training keeps it further down.
    places = (found, found / "pretrained_model", found / "checkpoints/last/pretrained_model")
    folder = next((place for place in places if (place / "config.json").is_file()), None)
    if not folder:
        raise UsageError(f"{source} is not a LeRobot checkpoint: it has no config.json")
    if (kind := read_json(folder / "config.json").get("type")) not in LEROBOT_TYPES:
        advice = "name it with pi05:" if kind in ("pi0", "pi05") else "wrap it as a python: policy"
        raise UsageError(
            f"{source} is of the type {kind!r}, and lerobot: runs {', '.join(LEROBOT_TYPES)}; {advice}"
        )
    if not (folder / "policy_preprocessor.json").is_file():
        raise UsageError(
            f"{source} has no saved processors; run LeRobot's migrate_policy_normalization.py on it"
        )
    return folder
