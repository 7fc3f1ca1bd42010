"""Things that happen to an unattended run, and what must hold afterwards."""

import errno
import fcntl
import json
import os
import resource
import signal
import sys
import time
from pathlib import Path

import forked
from commands import assert_same_episodes, ctxrl_json, read_episodes

from ctxrl.datasets.index import INDEX


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def descendants(pid):
    try:
        lists = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
    except OSError:  # It ended meanwhile.
        return []
    return [found for child in " ".join(lists).split() for found in (child, *descendants(child))]


def alive(pid):
    return os.path.exists(f"/proc/{pid}/exe")  # noqa: PTH110 (a zombie's link leads nowhere)


def close_input():
    os.close(0)
    sys.stdin = None


def limit_file_size(size):
    """Writes past it fail as on a full disk, and leave as torn a file."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def break_locks():
    def flock(*arguments):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    fcntl.flock = flock


def stored(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).glob("episodes/*.h5")}


def stop_after(command, out, seconds, how):
    """Whether the signal came in time. No child is left, and no episode is lost or written again."""
    before = stored(out)
    with forked.started([*command, "--out", out]) as (process, result):
        process.join(seconds)
        children = descendants(process.pid)
        (process.kill if how == signal.SIGKILL else process.terminate)()
        done = result(60)
    assert done.returncode in (-how, 128 + how) or (done.returncode == 0 and done.stdout), done
    assert "Traceback" not in done.stderr, done.stderr
    wait_until(lambda: not any(map(alive, children)), 10)
    assert before.items() <= stored(out).items()
    return not done.stdout


def assert_resumes(command, out, whole):
    """`whole` is the result of an unbroken run. A finetune's holds a digest of the weights."""
    before = stored(out)
    assert ctxrl_json(*command, "--out", out) | {"path": None} == whole | {"path": None}
    assert before.items() <= stored(out).items()
    assert_same_episodes(read_episodes(out), read_episodes(whole["path"]))
    assert _contents(out) == _contents(whole["path"])


def _contents(folder):
    """Every file's name, so leftovers show; and what must not differ within them."""

    def content(path):
        if path.name == "manifest.json":
            return json.loads(path.read_text())["results"]
        return path.read_bytes() if path.suffix in (".jsonl", ".txt", ".safetensors") else None

    files = (path for path in Path(folder).rglob("*") if path.is_file() and "tfevents" not in path.name)
    # The index is a cache, which a run writes only if it finds many episodes on resuming.
    return {path.relative_to(folder): content(path) for path in files if path.name != INDEX}
