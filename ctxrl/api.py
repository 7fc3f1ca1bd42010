"""The commands as Python functions, and policies and stores as objects."""

import contextlib
import inspect
import logging
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ctxrl.core.errors import BusyError, CtxrlError, UsageError  # noqa: F401 (they are offered too)
from ctxrl.core.utils.cpus import limit_threads
from ctxrl.core.utils.progress import log_to_stderr
from ctxrl.pipeline import commands, results
from ctxrl.pipeline.options import Command, NoResult, RunOptions
from ctxrl.pipeline.parsing import parse, takes_several

if TYPE_CHECKING:
    from ctxrl.pipeline.loading import LoadedPolicy, OpenStore


@contextlib.contextmanager
def _as_a_command() -> Iterator[None]:
    """Messages are shown unless the caller has set up logging, and torch gets its threads back.

    Their number changes the rounding, so each call begins with as many as a new process would have.
    """
    if not logging.getLogger("ctxrl").hasHandlers():
        log_to_stderr()
    limit_threads()
    threads = sys.modules["torch"].get_num_threads() if "torch" in sys.modules else None
    if changer := sys.modules.get("ctxrl.core.utils.threads"):
        changer.torch.set_num_threads(changer.ALL_THREADS)
    try:
        yield
    finally:
        if changer := sys.modules.get("ctxrl.core.utils.threads"):
            changer.torch.set_num_threads(threads or changer.ALL_THREADS)


def _named(value: Any) -> Any:
    """A policy that is passed as an object gets a name, under which later stages find it."""
    if not hasattr(value, "infer"):
        return value
    from ctxrl.backends.policies.python.spec import spec_of

    return spec_of(value)


def _function[Result: results.Result](
    command: str, options: type[Command], result: type[Result]
) -> Callable[..., Result]:
    @_as_a_command()
    def call(*inputs: Any, config: str | Path | None = None, **given: Any) -> Any:
        if inputs:
            names = options.arguments()
            if not names or names[0] in given or (len(inputs) > 1 and not takes_several(options, names[0])):
                raise UsageError(f"{command} was given too many inputs; give its options by name")
            given[names[0]] = inputs if len(inputs) > 1 else inputs[0]
        given = {name: _named(value) for name, value in given.items() if value is not None}
        with contextlib.suppress(NoResult):
            return result(**parse(options, given, Path(config) if config else None, command).run())
        return None

    fields = options.model_fields
    call.__doc__ = "\n    ".join(
        [f"{options.__doc__}\n", *(f"{name}: {fields[name].description}" for name in fields)]
    )
    keywords = {"config": None} | {name: field.default for name, field in fields.items()}
    call.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter("inputs", inspect.Parameter.VAR_POSITIONAL)]
        + [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value)
            for name, value in keywords.items()
        ]
    )
    return call


collect = _function("collect", commands.CollectOptions, results.Collected)
pretrain = _function("pretrain", commands.PretrainOptions, results.Pretrained)
search_prompts = _function("search-prompts", commands.SearchPromptsOptions, results.Searched)
train_disc = _function("train-disc", commands.TrainDiscOptions, results.TrainedDiscriminator)
finetune = _function("finetune", commands.FinetuneOptions, results.Finetuned)
evaluate = _function("eval", commands.EvaluateOptions, results.Evaluation)
compare = _function("compare", commands.CompareOptions, results.Comparison)


@_as_a_command()
def load_policy(policy: Any, device: str = "auto", seed: int = 0) -> "LoadedPolicy":
    """Anything that --policy takes, but for `scripted`."""
    from ctxrl.pipeline.loading import LoadedPolicy

    return LoadedPolicy(
        os.fspath(_named(policy)), parse(RunOptions, {"device": device, "seed": seed}, None, "")
    )


def open_store(path: str | os.PathLike[str]) -> "OpenStore":
    """The episodes of any artifact that has some."""
    from ctxrl.pipeline.loading import OpenStore

    return OpenStore(Path(path))


def correct_libero() -> None:
    """Give every stock LIBERO environment made after this call the benchmark's contacts and textures.

    robosuite's Lift, PickPlaceCan and NutAssemblySquare get the contacts too. Raises `UsageError` if the
    installed MuJoCo cannot be corrected.
    """
    from ctxrl.backends.sims.libero.backend import correct_stock_libero

    correct_stock_libero()
