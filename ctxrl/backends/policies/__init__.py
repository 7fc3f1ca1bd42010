"""Policies by the name that `--policy` gives. Each family is imported only when it is asked for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ctxrl.backends.plugins import find_plugin
from ctxrl.backends.policies.python import policy as python_policy
from ctxrl.backends.policies.python.loading import open_policy, open_saved
from ctxrl.backends.policies.python.spec import PREFIXES as USERS_CODE
from ctxrl.backends.policies.uniform import RandomPolicy
from ctxrl.backends.tasks import demonstrator
from ctxrl.core.errors import UsageError, nearest
from ctxrl.core.files import read_json
from ctxrl.core.finetune import per_prompt
from ctxrl.core.methods.registry import LEARNERS
from ctxrl.core.protocols import Demonstrator, Policy, Task, View
from ctxrl.datasets.artifact import Artifact

SAVED_IN = "policy"  # The folder, within an artifact.
BUILT_IN = ("scripted", "random")
ARM_ACTION_SIZE = 7  # For `serve random`, which has no task to ask.
PI0_FAMILY, REMOTE = ("pi05:", "pi0:"), "openpi://"


def canonical_spec(spec: str, loaded: object = None) -> str:
    """`spec` in a form that names the same policy from any directory."""
    if isinstance(loaded, python_policy.PythonPolicy):
        return str(loaded.spec)
    if not spec.startswith(PI0_FAMILY):
        return spec
    from ctxrl.backends.policies.pi05.options import at_commits, canonical, parse

    return canonical(*at_commits(*parse(spec)))


def policy_artifact(spec: str) -> Artifact | None:
    """The artifact that `spec` names, or None if it names a built-in policy or a plugin's."""
    if spec in BUILT_IN or spec.startswith((*PI0_FAMILY, *USERS_CODE, REMOTE)):
        return None
    if ":" in spec and find_plugin("policies", spec.partition(":")[0]):
        return None
    if not Path(spec).exists() and (":" in spec or "?" in spec):
        raise UsageError(
            f"unknown policy {spec!r}; give a folder, python:FILE.py:CLASS, lerobot:PATH_OR_HUB_ID, "
            "pi05:PATH_OR_HUB_ID or openpi://HOST:PORT"
        )
    if spec.isalpha() and not Path(spec).exists():
        choices = [*BUILT_IN, *(found.parent.name for found in Path().glob("*/manifest.json"))]
        raise UsageError(
            f"unknown policy {spec!r}, and no such folder; the nearest is {nearest(spec, choices)!r}"
        )
    return Artifact.open(spec).require("policy")


def runs_users_code(policy: Policy | Demonstrator) -> bool:
    """Under whatever learners have added, which only lengthen its identity."""
    return policy.identity.startswith(tuple(prefix.replace(":", "-") for prefix in USERS_CODE))


def load_policy(
    spec: str, tasks: Sequence[Task], device: str, inherited: bool = False, code: str | None = None
) -> Policy | Demonstrator:
    """The policy, checked against the tasks that it is to run.

    An `inherited` spec comes from an artifact. `code` is the user's name for the code under a saved policy.
    """
    if spec == "scripted":
        return demonstrator(tasks)
    policy: Policy
    if spec == "random":
        policy = RandomPolicy(tasks[0].action_size if tasks else ARM_ACTION_SIZE)
    elif artifact := policy_artifact(spec):
        policy = load_saved(artifact.path / SAVED_IN, device, code)
    elif spec.startswith(USERS_CODE):
        policy = open_policy(spec, device, named=not inherited)
    elif spec.startswith(PI0_FAMILY):
        policy = _pi05(spec, device)
    elif spec.startswith(REMOTE):
        from ctxrl.backends.policies.openpi.client import connect_policy

        policy = connect_policy(spec)
    else:
        family, _, argument = spec.partition(":")
        policy = find_plugin("policies", family).from_spec(argument, device)  # type: ignore[union-attr]
    for task in tasks:
        if policy.action_convention not in (None, task.action_convention):
            raise UsageError(
                f"the policy acts in {policy.action_convention!r}, "
                f"but {task.name} takes {task.action_convention!r}"
            )
    return policy


def load_saved(directory: Path, device: str, code: str | None = None) -> Policy:
    """What `Policy.save` wrote."""
    description = read_json(directory / "policy.json")
    match description["family"]:
        case "random":
            return RandomPolicy(description["action_size"])
        case "dit":
            from ctxrl.backends.devices import choose_device
            from ctxrl.backends.policies.dit.policy import DitPolicy
            from ctxrl.backends.vision import encoders

            return DitPolicy.load(directory, choose_device(device), encoders(device))
        case "pi05":
            return _pi05(directory, device)
        case python_policy.FAMILY:
            return open_saved(directory, device, code)
        case "openpi":
            from ctxrl.backends.policies.openpi.client import connect_policy

            return connect_policy(description["spec"], description["identity"])
        case per_prompt.FAMILY:
            return per_prompt.load_per_prompt(
                directory, description, lambda member: load_saved(member, device, code)
            )
        case family if plugin := find_plugin("policies", family):
            return plugin.load(directory, device)
        case _:
            return _adapted(directory, description, device, code)


def _adapted(directory: Path, description: dict[str, Any], device: str, code: str | None) -> Policy:
    """A base policy, with a learner's network on top."""
    from ctxrl.backends.vision import encoders

    for kind in (method.load().policy_type for method in LEARNERS.values()):
        if kind and kind.network_type.family == description["family"]:
            base, network = (
                load_saved(directory / "base", device, code),
                kind.network_type.load(directory, encoders(device)),
            )
            return kind(base, network, View(**description.get("view", {})))
    raise UsageError(
        f"{directory} holds a {description['family']!r} policy, which no installed package provides"
    )


def _pi05(source: str | Path, device: str) -> Policy:
    """From a spec, or from a saved policy's directory."""
    from ctxrl.backends.policies.pi05.checkpoint import Checkpoint
    from ctxrl.backends.policies.pi05.policy import Pi05Policy

    return Pi05Policy.placed(
        Checkpoint.load(source) if isinstance(source, Path) else Checkpoint.open(source), device
    )
