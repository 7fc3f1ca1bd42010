"""The `ctxrl` program: its commands, and how every fault becomes one line and an exit status."""

import logging
import os
import sys
from importlib.metadata import version
from typing import Annotated, NoReturn

import typer

from ctxrl.cli import (
    collect,
    compare,
    demo,
    doctor,
    evaluate,
    export,
    finetune,
    label,
    pretrain,
    report,
    search_prompts,
    serve,
    store,
    store_export,
    store_import,
    tasks,
    train_disc,
    widowx,
)
from ctxrl.cli.output import StderrHandler, path_only
from ctxrl.cli.parsing import as_command
from ctxrl.cli.process import prepare_process
from ctxrl.cli.serving import as_server
from ctxrl.core.errors import CtxrlError

log = logging.getLogger("ctxrl")

app = typer.Typer(rich_markup_mode=None, pretty_exceptions_enable=False)
for _name, _module in {
    "demo": demo,
    "collect": collect,
    "pretrain": pretrain,
    "search-prompts": search_prompts,
    "train-disc": train_disc,
    "finetune": finetune,
    "eval": evaluate,
    "label": label,
    "report": report,
    "export": export,
}.items():
    app.command(_name)(as_command(_module.run, path_only, counts=_module in (collect, evaluate)))
app.command("compare")(as_command(compare.run, compare.show))
app.command("serve")(as_server(serve.prepare))
app.command("doctor")(as_command(doctor.run, doctor.show))
app.command("tasks")(as_command(tasks.run, tasks.show))
_store = typer.Typer(help="Look into, import and export episode stores.", rich_markup_mode=None)
_store.command("info")(as_command(store.info, store.show))
_store.command("import")(as_command(store_import.run, path_only))
_store.command("export")(as_command(store_export.run, path_only))
app.add_typer(_store, name="store")
_widowx = typer.Typer(help="Set up a WidowX arm, or stand in for one.", rich_markup_mode=None)
_widowx.command("home")(as_command(widowx.home, widowx.show_state))
_widowx.command("stand-in")(as_server(widowx.stand_in))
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
    log.addHandler(StderrHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    prepare_process()
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="ctxrl", standalone_mode=False))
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
