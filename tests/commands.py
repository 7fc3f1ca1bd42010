"""Running the real program, as a user would."""

import json
import subprocess
import sys

CTXRL = [sys.executable, "-m", "ctxrl"]
MICROWAVE = "libero_90/KITCHEN_SCENE6_close_the_microwave"
MUG_TASK = "libero_90/KITCHEN_SCENE6_put_the_yellow_and_white_mug_to_the_front_of_the_white_mug"


def ctxrl(*arguments, stdin="", **options):
    command = [*CTXRL, *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=600, **options)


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
