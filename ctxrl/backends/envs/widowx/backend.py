"""The arm's entry in the table of environment backends."""

from urllib.parse import urlsplit

from ctxrl.backends.envs.widowx.rig import PI0_STATE, Rig
from ctxrl.core.errors import UsageError
from ctxrl.core.protocols import Env, Task, View

STOCK_PORT = 5556


def address(spec: str) -> tuple[str, int]:
    try:
        parts = urlsplit(spec)
        host, port = parts.hostname, STOCK_PORT if parts.port is None else parts.port
        rest = parts.path.strip("/") or parts.query or parts.fragment or "@" in spec
        if parts.scheme == "widowx" and host and ":" not in host and port and not rest:
            return host, port
    except ValueError:
        pass
    raise UsageError(f"name an arm as widowx://HOST:PORT, with a host name or an IPv4 address, not {spec!r}")


def describe(spec: str, prompt: str, rig: Rig) -> Task:
    host, port = address(spec)
    return Task(
        name=f"widowx://{host}:{port}",
        instruction=prompt,
        instruction_source="prompt",
        max_steps=rig.episode.max_steps,
        official_starts=0,
        action_size=len(rig.actions.order),
        action_convention=rig.actions.convention,
        nouns=rig.episode.objects,
        physical=True,
        action_range=rig.action_range,
        proprioception=() if PI0_STATE in rig.state else tuple(rig.state),
    )


def resolve(spec: str) -> list[Task]:
    """An address says nothing of the goal or the rig: a command fills those in, with `describe`."""
    return [describe(spec, "", Rig())]


def make(task: Task, view: View) -> Env:
    """Workers ask for this, and they would retry, or replay stored states."""
    raise UsageError(f"{task.name} is a real arm: only collect, search-prompts, finetune and eval drive it")
