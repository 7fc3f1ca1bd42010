"""From a command's options to its flags and its --help."""

import inspect
import typing
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from ctxrl.cli.inputs import with_stdin
from ctxrl.core.errors import UsageError
from ctxrl.core.settings import Settings
from ctxrl.pipeline.options import Command
from ctxrl.pipeline.parsing import dashed, parse, takes_several

METAVARS = {int: "N", float: "X", Path: "PATH"}


class Sectioned(TyperCommand):
    """Typer's own panels would import rich, which doubles the time of --help."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict(list)
        parameters: list[Any] = self.get_params(ctx)
        for parameter in parameters:
            usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
            sections[parameter.rich_help_panel or usual].append(parameter.get_help_record(ctx))
        for title in sorted(sections, key=lambda title: (title != "Arguments", title != "Options")):
            with formatter.section(title):
                formatter.write_dl(sections[title])


def as_command(options: type[Command], run: Callable[[Command, bool], None]) -> Callable[..., None]:
    """`run` gets the parsed options, and whether --json was given."""

    def command(context: typer.Context, config: list[Path] | None, json: bool, **flags: Any) -> None:
        given = {
            name: _one(name, value) if isinstance(value, list) and not takes_several(options, name) else value
            for name, value in flags.items()
            if value not in (None, [])
        }
        file = _one("config", config) if config else None
        run(with_stdin(parse(options, given, file, context.info_name or "")), json)

    names = dict.fromkeys([*options.common, *options.model_fields])
    annotations = {name: _annotation(options, name) for name in names} | {
        "context": typer.Context,
        "config": Annotated[
            list[Path] | None, typer.Option(metavar="FILE", help="TOML settings. Flags win.")
        ],
        "json": Annotated[bool, typer.Option("--json", help="Print one JSON object.")],
    }
    parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in annotations.items()
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__, command.__doc__ = annotations, options.__doc__
    return command


def _one[Value](name: str, values: list[Value]) -> Value:
    """Left to the parser, the last would win without a word."""
    if len(set(values)) > 1:
        raise UsageError(
            f"--{dashed(name)} is given twice, as {values[0]} and {values[-1]}, but takes one value"
        )
    return values[0]


def _annotation(options: type[Command], name: str) -> Any:
    """Values stay text here, so that pydantic checks flags and files alike."""
    field = options.model_fields[name]
    if name in options.arguments():
        kind: Any = list[str] if takes_several(options, name) else str
        return Annotated[
            kind | None,
            typer.Argument(help=f"{field.description} - reads standard input.", show_default=False),
        ]
    outer = (field.annotation, *typing.get_args(field.annotation))
    kinds = (*outer, *(inner for kind in outer[1:] for inner in typing.get_args(kind)[:1]))
    default = (
        ""
        if field.is_required() or field.default in (None, []) or field.default is False
        else f"  [default: {field.default}]"
    )
    choices = [
        word for found in outer if typing.get_origin(found) is Literal for word in typing.get_args(found)
    ]
    declaring = next(
        base for base in options.mro()[::-1] if issubclass(base, Settings) and name in base.model_fields
    )
    option = typer.Option(
        help=f"{field.description}{default}",
        metavar=None
        if bool in kinds
        else next((METAVARS[kind] for kind in kinds if kind in METAVARS), "TEXT"),
        show_default=False,
        autocompletion=(lambda: choices) if choices else None,
        rich_help_panel=declaring.section if options.common and name not in options.common else None,
    )
    return Annotated[(bool if bool in kinds else list[str]) | None, option]
