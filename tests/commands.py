"""Running the real program, as a user would."""

import json
import subprocess
import sys
from pathlib import Path

import forked
import h5py
import numpy as np

CTXRL = [sys.executable, "-m", "ctxrl"]
MICROWAVE = "libero_90/KITCHEN_SCENE6_close_the_microwave"
MUG_TASK = "libero_90/KITCHEN_SCENE6_put_the_yellow_and_white_mug_to_the_front_of_the_white_mug"


def ctxrl(*arguments, stdin="", timeout=600, **options):
    words = [*map(str, arguments)]
    if not options:
        return forked.run(words, stdin, timeout=timeout)
    return subprocess.run(
        [*CTXRL, *words], input=stdin, capture_output=True, text=True, timeout=timeout, **options
    )


def ctxrl_json(*arguments, **options):
    done = ctxrl(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def refusal(*arguments, status=2, **options):
    """The one line with which a command refuses."""
    done = ctxrl(*arguments, **options)
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    (line,) = done.stderr.splitlines()
    return line


def read_episodes(store):
    """Each episode's attributes and arrays, read with plain h5py."""
    episodes = []
    for path in sorted(Path(store).glob("episodes/*.h5")):
        with h5py.File(path) as file:
            demo, names = file["data/demo_0"], []
            demo.visit(names.append)
            arrays = {name: demo[name][()] for name in names if isinstance(demo[name], h5py.Dataset)}
            episodes.append(dict(demo.attrs) | arrays)
    return episodes


def assert_same_episodes(first, second):
    assert len(first) == len(second) > 0
    np.testing.assert_equal(first, second)
