from ctxrl.cli.options import RunOptions


def run(options: RunOptions) -> dict: ...
