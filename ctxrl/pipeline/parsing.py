"""From a caller's values and a TOML file to a command's options."""

import os
import typing
from pathlib import Path
from typing import Any

import pydantic

from ctxrl.core.errors import UsageError, nearest, unknown
from ctxrl.core.files import read_toml
from ctxrl.core.settings import first_fault
from ctxrl.pipeline.options import Command

CONFIGURABLE = ("collect", "pretrain", "search-prompts", "train-disc", "finetune", "eval", "demo", "serve")
CHOICES = {"algo", "reward", "guard", "vlm"}


def parse[Options: Command](
    options: type[Options], given: dict[str, Any], config: Path | None, command: str
) -> Options:
    """`given` overrides the file. An option that would have no effect is refused."""
    filed = _read_config(options, config, command) if config else {}
    for name in given.keys() - options.model_fields.keys():
        raise unknown("option", name, options.model_fields)

    def label(name: str) -> str:
        return f"--{dashed(name)}" if name in given else f"{dashed(name)} in {config}"

    values = {name: _plain(options, name, value) for name, value in (filed | given).items()}
    try:
        parsed = options.model_validate(values)
    except pydantic.ValidationError as invalid:
        error, reason = first_fault(invalid)
        name, value = "".join(map(str, error["loc"][:1])), str(error["input"])[:60]
        if error["type"] == "missing":
            raise UsageError(f"missing {name}: {options.model_fields[name].description}") from None
        if error["type"] == "literal_error":
            choices = error["ctx"]["expected"].replace(" or ", ", ").split(", ")
            reason += f"; the nearest is {nearest(value, choices)}"
        raise UsageError(f"bad {label(name)} {value!r}: {reason}" if name else reason) from None
    # A file may hold settings for its own choices, which the caller then replaces.
    overridden = filed.keys() & given.keys() & CHOICES
    for name, reason in sorted(parsed.unused().items()):
        if name in given or (name in filed and not overridden):
            raise UsageError(f"{label(name)} has no effect {reason}")
    return parsed


def takes_several(options: type[Command], name: str) -> bool:
    return typing.get_origin(options.model_fields[name].annotation) is list


def dashed(name: str) -> str:
    return name.replace("_", "-")


def _plain(options: type[Command], name: str, value: Any) -> Any:
    """A path or an earlier result as text, and one value where several may be given as a list."""
    several = isinstance(value, list | tuple)
    items = [
        os.fspath(item) if isinstance(item, os.PathLike) else item for item in (value if several else [value])
    ]
    return items if several or takes_several(options, name) else items[0]


def _read_config(options: type[Command], path: Path, command: str) -> dict[str, Any]:
    """The file's top-level settings, and over them those in the command's own table."""
    content = read_toml(path)
    tables = {name: content.pop(name) for name, value in list(content.items()) if isinstance(value, dict)}
    for name in tables.keys() - CONFIGURABLE:
        raise unknown(f"table in {path}:", name, CONFIGURABLE)
    values: dict[str, Any] = {}
    for key, value in (content | tables.get(command, {})).items():
        if (name := key.replace("-", "_")) not in options.model_fields:
            raise unknown(f"setting in {path}:", key, map(dashed, options.model_fields))
        if name in values:
            raise UsageError(f"{path} sets {dashed(name)} twice")
        if isinstance(value, bool) and options.model_fields[name].annotation not in (bool, bool | None):
            raise UsageError(f"bad {key} in {path}: it cannot be true or false")
        values[name] = value
    return values
