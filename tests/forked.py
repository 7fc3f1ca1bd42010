"""The real program in a process of its own, forked from one that has done the slow imports already."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(
    [
        "torch._dynamo",
        "transformers.models.bert.modeling_bert",
        "transformers.models.auto.tokenization_auto",
        "matplotlib.figure",
        "ctxrl.cli.app",
        "ctxrl.pipeline.setup",
        "ctxrl.pipeline.finetune",
        "ctxrl.datasets.curves",
    ]
)


def _main(arguments, folder, environment, streams, prepare):
    from ctxrl.cli.app import main

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for number, path in enumerate(streams):
        os.dup2(os.open(path, os.O_RDWR), number)
    sys.argv, sys.stdin = ["ctxrl", *arguments], os.fdopen(0, closefd=False)
    if prepare:
        prepare()
    main()


@contextlib.contextmanager
def started(arguments, stdin="", prepare=None):
    """The running process, and a function that waits for its result. `prepare` runs in it first."""
    with tempfile.TemporaryDirectory() as scratch:
        streams = [Path(scratch, name) for name in ("in", "out", "err")]
        for path, text in zip(streams, (stdin, "", ""), strict=True):
            path.write_text(text, newline="")
        words = [*map(str, arguments)]
        process = SERVER.Process(target=_main, args=(words, Path.cwd(), dict(os.environ), streams, prepare))
        process.start()

        def result(timeout=600):
            process.join(timeout)
            return subprocess.CompletedProcess(
                words, process.exitcode, *(path.read_text() for path in streams[1:])
            )

        try:
            yield process, result
        finally:
            process.kill()


def run(arguments, stdin="", timeout=600, prepare=None):
    with started(arguments, stdin, prepare) as (_, result):
        return result(timeout)
