"""The `ctxrl` program: its commands, and how every fault becomes one line and an exit status."""

import json
import logging
import os
import sys
from collections.abc import Callable
from importlib.metadata import version
from operator import itemgetter
from typing import Annotated, Any, NoReturn

import typer

from ctxrl.cli import output
from ctxrl.cli.flags import Sectioned, as_command
from ctxrl.cli.process import prepare_process
from ctxrl.core.errors import CtxrlError
from ctxrl.core.utils.progress import log_to_stderr
from ctxrl.pipeline import commands
from ctxrl.pipeline.options import Command, NoResult

log = logging.getLogger("ctxrl")

Run = Callable[[Command, bool], None]


class ShortfallError(CtxrlError):
    """The work is done, and its result is below what was asked for."""

    exit_status = 3


def _printing(show: Callable[[Any], str] = itemgetter("path"), counts: bool = False) -> Run:
    """A command that `counts` episodes has failed if any is missing for an error."""

    def run(options: Command, as_json: bool) -> None:
        stdout, sys.stdout = sys.stdout, sys.stderr  # Libraries print there, and Ray does so at any time.
        result = options.run()
        print(json.dumps(result) if as_json else show(result), file=stdout, flush=True)
        if counts and result["errors"]:
            raise CtxrlError(
                f"{result['errors']} episodes ended in error, and count as neither success nor failure"
            )
        if result.get("passed") is False:
            raise ShortfallError(f"{result['successes']} of {result['episodes']} is below --min-success")
        if result.get("faults"):
            raise CtxrlError(f"{result['faults']} of the checks found a fault")

    return run


def _serving(options: Command, as_json: bool) -> None:
    address, serve = options.run()
    print(json.dumps(address) if as_json else address["url"], flush=True)
    serve()


app = typer.Typer(rich_markup_mode=None, pretty_exceptions_enable=False)
_store = typer.Typer(help="Look into, import and export episode stores.", rich_markup_mode=None)
_widowx = typer.Typer(help="Set up a WidowX arm, or stand in for one.", rich_markup_mode=None)
for _group, _name, _options, _run in (
    (app, "demo", commands.DemoOptions, _printing()),
    (app, "collect", commands.CollectOptions, _printing(counts=True)),
    (app, "pretrain", commands.PretrainOptions, _printing()),
    (app, "search-prompts", commands.SearchPromptsOptions, _printing()),
    (app, "train-disc", commands.TrainDiscOptions, _printing()),
    (app, "finetune", commands.FinetuneOptions, _printing()),
    (app, "eval", commands.EvaluateOptions, _printing(counts=True)),
    (app, "label", commands.LabelOptions, _printing()),
    (app, "report", commands.ReportOptions, _printing()),
    (app, "export", commands.ExportOptions, _printing()),
    (app, "compare", commands.CompareOptions, _printing(output.show_comparison)),
    (app, "serve", commands.ServeOptions, _serving),
    (app, "doctor", commands.DoctorOptions, _printing(output.show_checks)),
    (app, "tasks", commands.TasksOptions, _printing(output.show_tasks)),
    (_store, "info", commands.StoreInfoOptions, _printing(output.show_store)),
    (_store, "import", commands.StoreImportOptions, _printing()),
    (_store, "export", commands.StoreExportOptions, _printing()),
    (_widowx, "home", commands.WidowxHomeOptions, _printing(output.show_arm_state)),
    (_widowx, "stand-in", commands.WidowxStandInOptions, _serving),
):
    _group.command(_name, cls=Sectioned)(as_command(_options, _run))
app.add_typer(_store, name="store")
app.add_typer(_widowx, name="widowx")


def _print_version(asked: bool) -> None:
    if asked:
        print(version("ctxrl"))
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Take a robot policy from near-zero success to a working skill."""


def _stop(status: int, message: str) -> NoReturn:
    log.error("ctxrl: %s", " ".join(message.split("\n")))
    sys.exit(status)


def main() -> NoReturn:
    log_to_stderr()
    prepare_process()
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="ctxrl", standalone_mode=False))
    except NoResult:
        sys.exit(0)
    except CtxrlError as error:
        _stop(error.exit_status, str(error))
    except typer.TyperException as error:
        _stop(2, getattr(error, "format_message", error.__str__)())
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except BrokenPipeError:
        os._exit(1)  # The reader has gone, and flushing at exit would only fail again.
    except OSError as error:
        _stop(1, str(error))
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # torch's, which is not imported here.
            raise
        _stop(75, "the GPU ran out of memory; run it again when the card is freer, or lower --workers")
