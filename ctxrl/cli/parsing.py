"""From a settings class to a typer command, and from flags and a TOML file back to settings."""

import inspect
import sys
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import typer

from ctxrl.cli.options import POSITIONAL
from ctxrl.cli.output import print_result
from ctxrl.core.errors import UsageError, nearest, unknown
from ctxrl.core.files import read_toml
from ctxrl.core.settings import Settings

CONFIGURABLE = ("collect", "pretrain", "search-prompts", "train-disc", "finetune", "eval", "demo", "serve")
CHOICES = {"algo", "reward", "guard", "vlm"}
METAVARS = {int: "N", float: "X", Path: "PATH"}


def as_command(
    run: Callable[[Any], dict[str, Any]], show: Callable[[dict[str, Any]], str], counts: bool = False
) -> Callable[..., None]:
    """The fields of `run`'s settings become the options. `show` gives the output without --json.

    A command that `counts` episodes has failed if any is missing for an error.
    """
    options: type[Settings] = typing.get_type_hints(run)["options"]

    def command(context: typer.Context, config: list[Path] | None, json: bool, **flags: Any) -> None:
        fields, file = options.model_fields, _one("config", config) if config else None
        given = {
            name: value if _takes_several(fields[name]) or not isinstance(value, list) else _one(name, value)
            for name, value in flags.items()
            if value is not None and value != []
        }
        stdout = sys.stdout  # A run may point that elsewhere, to keep a library's chatter out of it.
        print_result(run(parse(options, given, file, context.info_name or "")), show, json, stdout, counts)

    def parameter(name: str, annotation: Any, default: Any = None) -> inspect.Parameter:
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)

    parameters = [parameter(name, _typer_type(field)) for name, field in options.model_fields.items()]
    parameters += [
        parameter("context", typer.Context),
        parameter(
            "config",
            Annotated[list[Path] | None, typer.Option(metavar="FILE", help="TOML settings. Flags win.")],
        ),
        parameter("json", Annotated[bool, typer.Option("--json", help="Print one JSON object.")], False),
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__doc__ = run.__doc__
    return command


def _takes_several(field: pydantic.fields.FieldInfo) -> bool:
    return typing.get_origin(field.annotation) is list


def _one[Value](name: str, values: list[Value]) -> Value:
    """Left to the parser, the last would win without a word."""
    if len(set(values)) > 1:
        raise UsageError(
            f"--{_dashed(name)} is given twice, as {values[0]} and {values[-1]}, but takes one value"
        )
    return values[0]


def _typer_type(field: pydantic.fields.FieldInfo) -> Any:
    """Values stay text here, so that pydantic checks flags and files alike."""
    outer = (field.annotation, *typing.get_args(field.annotation))
    kinds = (*outer, *(inner for kind in outer[1:] for inner in typing.get_args(kind)[:1]))
    kind: Any = list[str] if _takes_several(field) else bool if bool in kinds else str
    if POSITIONAL in field.metadata:
        return Annotated[kind | None, typer.Argument(help=field.description, show_default=False)]
    default = "" if field.default in (None, []) or field.default is False else f"  [default: {field.default}]"
    metavar = (
        None if kind is bool else next((METAVARS[found] for found in kinds if found in METAVARS), "TEXT")
    )
    choices = [
        word for found in outer if typing.get_origin(found) is Literal for word in typing.get_args(found)
    ]
    option = typer.Option(
        help=f"{field.description}{default}",
        metavar=metavar,
        show_default=False,
        autocompletion=(lambda: choices) if choices else None,
    )
    return Annotated[(bool if kind is bool else list[str]) | None, option]


def parse(options: type[Settings], flags: dict[str, Any], config: Path | None, command: str) -> Settings:
    filed = _read_config(options, config, command) if config else {}
    settings = _validated(options, filed | flags, flags, config)
    # A file may hold settings for its own choices, which a flag then replaces.
    overridden = filed.keys() & flags.keys() & CHOICES
    for name, reason in settings.unused().items():
        if name in flags or (name in filed and not overridden):
            raise UsageError(f"{_label(name, flags, config)} has no effect {reason}")
    return settings


def _label(name: str, flags: dict[str, Any], config: Path | None) -> str:
    return f"--{_dashed(name)}" if name in flags else f"{_dashed(name)} in {config}"


def _validated(
    options: type[Settings], values: dict[str, Any], flags: dict[str, Any], config: Path | None
) -> Settings:
    try:
        return options.model_validate(values)
    except pydantic.ValidationError as invalid:
        error = invalid.errors()[0]
        reason = error["msg"].removeprefix("Value error, ")
        if not error["loc"]:
            raise UsageError(reason) from None
        name, given = str(error["loc"][0]), str(error["input"])[:60]
        label = _label(name, flags, config)
        if error["type"] == "literal_error":
            hint = nearest(given, error["ctx"]["expected"].replace(" or ", ", ").split(", "))
            reason += f"; the nearest is {hint}"
        raise UsageError(f"bad {label} {given!r}: {reason[0].lower()}{reason[1:]}") from None


def _read_table(path: Path, command: str) -> dict[str, Any]:
    """The file's top-level settings, and over them those in the command's own table."""
    content = read_toml(path)
    tables = {name: content.pop(name) for name, value in list(content.items()) if isinstance(value, dict)}
    for name in tables.keys() - CONFIGURABLE:
        raise unknown(f"table in {path}:", name, CONFIGURABLE)
    return content | tables.get(command, {})


def _read_config(options: type[Settings], path: Path, command: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in _read_table(path, command).items():
        name = key.replace("-", "_")
        if name not in options.model_fields:
            raise unknown(f"setting in {path}:", key, map(_dashed, options.model_fields))
        if name in values:
            raise UsageError(f"{path} sets {_dashed(name)} twice")
        annotation = options.model_fields[name].annotation
        if isinstance(value, bool) and annotation not in (bool, bool | None):
            raise UsageError(f"bad {key} in {path}: it cannot be true or false")
        values[name] = [value] if typing.get_origin(annotation) is list and isinstance(value, str) else value
    return values


def _dashed(name: str) -> str:
    return name.replace("_", "-")
