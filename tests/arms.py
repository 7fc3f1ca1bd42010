"""A stand-in arm in a thread, and commands run against it in this process."""

import contextlib
import shutil
import threading
from pathlib import Path

import numpy as np
from commands import read_episodes

from ctxrl.backends.robots.widowx.link import LOCKS
from ctxrl.backends.robots.widowx.stand_in import StandIn
from ctxrl.pipeline.commands import CollectOptions

UNATTENDED = {"label_cmd": "echo success", "reset_cmd": "true"}
PATIENT = "[timing]\nreply = 10\nstale = 10\n"  # A busy machine is no fault of the arm's.


@contextlib.contextmanager
def stand_in(speed=200.0, kind=StandIn, **fault):
    """Its `commands` lists all that it was told to do."""
    commands, stop = [], threading.Event()
    server = kind(speed=speed, on_command=commands.append, **fault)
    server.commands = commands
    thread = threading.Thread(target=server.serve, args=[stop])
    thread.start()
    try:
        yield server
    finally:
        stop.set()
        thread.join()
        shutil.rmtree(LOCKS / f"ctxrl-widowx-here-{server.url.rpartition(':')[2]}.lock", ignore_errors=True)


def keys(server):
    return [command["key"] for command in server.commands]


def steps(server):
    return np.array([command["action"] for command in server.commands if "action" in command])


def arm_file(text="", max_steps=4, timing=PATIENT):
    Path("arm.toml").write_text(f"{text}\n[episode]\nmax_steps = {max_steps}\n{timing}")
    return "arm.toml"


def on_arm(server, command=CollectOptions, **options):
    defaults = {"task": [server.url], "prompt": "reach", "policy": "random", "out": "run", "image_size": 16}
    given = defaults | UNATTENDED | options
    given["arm"] = given["arm"] if "arm" in given else arm_file()
    return command(**{key: value for key, value in given.items() if value is not None}).run()


def outcomes(store="run"):
    """Each episode's index, outcome and steps, once its arrays have been checked against each other."""
    episodes = read_episodes(store)
    for episode in episodes:
        rows = {
            len(values) for key, values in episode.items() if key.startswith(("obs/", "actions", "states"))
        }
        assert rows == {episode["num_samples"]}
        assert episode["rewards"].sum() == (episode["outcome"] == "success")
    return [(episode["episode"], episode["outcome"], episode["num_samples"]) for episode in episodes]
