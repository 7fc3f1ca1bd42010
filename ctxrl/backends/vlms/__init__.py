"""Prompt proposers by the name that `--vlm` gives."""

from collections.abc import Sequence

from ctxrl.backends.plugins import find_plugin
from ctxrl.backends.vlms.offline import OfflineProposer
from ctxrl.core.errors import unknown
from ctxrl.core.protocols import Supervisor


def load_supervisor(spec: str, instructions: Sequence[str]) -> Supervisor:
    """`instructions` are those that the policy was trained on."""
    if spec == "offline":
        return OfflineProposer(instructions)
    name, _, argument = spec.partition(":")
    if plugin := find_plugin("vlms", name):
        return plugin(argument)
    raise unknown("vlm", spec, ["offline"])
