"""Prompt proposers by the name that `--vlm` gives."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ctxrl.backends.plugins import find_plugin
from ctxrl.backends.vlms.chat import ChatModel
from ctxrl.backends.vlms.offline import OfflineProposer
from ctxrl.backends.vlms.supervisor import VlmSupervisor
from ctxrl.core.errors import unknown
from ctxrl.core.protocols import Supervisor
from ctxrl.core.settings import VlmSettings


def load_supervisor(
    spec: str | None, instructions: Sequence[str], settings: VlmSettings, device: str
) -> Callable[[Path], Supervisor | None]:
    """Check the spec now, and return what starts the supervisor once its run has a folder."""
    if spec is None:
        return lambda directory: None
    if spec == "offline":
        return lambda directory: OfflineProposer(instructions)
    return load_judge(spec, settings, device)


def load_judge(
    spec: str | None, settings: VlmSettings, device: str
) -> Callable[[Path], VlmSupervisor | None]:
    """Like `load_supervisor`, where only a real VLM will do."""
    model = load_chat_model(spec, settings, device) if spec else None
    return lambda directory: VlmSupervisor(model, directory / "vlm", settings.vlm_images) if model else None


def load_chat_model(spec: str, settings: VlmSettings, device: str) -> ChatModel:
    family, _, name = spec.partition(":")
    if family == "openai" and name:
        from ctxrl.backends.vlms.openai_chat import OpenAiChat

        return OpenAiChat(name, settings)
    if family == "hf" and name:
        from ctxrl.backends.vlms.local_chat import LocalChat

        return LocalChat(name, settings, device)
    if plugin := find_plugin("vlms", family):
        return plugin(name, settings)
    raise unknown("vlm", spec, ["offline", f"openai:{name or 'MODEL'}", f"hf:{name or 'MODEL'}"])
