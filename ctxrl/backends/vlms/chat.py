"""What ctxrl needs of a chat model, and how it gets a usable answer from one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from ctxrl.backends.vlms import templates
from ctxrl.backends.vlms.replies import BadReplyError, extract
from ctxrl.core.errors import CtxrlError

ATTEMPTS = 4


@dataclass(frozen=True)
class Question:
    role: str
    text: str
    images: Sequence[np.ndarray]
    key: str  # The answer is a JSON object with this one key,
    schema: dict[str, Any]  # whose value has this schema.
    attempt: int  # Counted across runs, so that a model that decodes greedily knows to vary.


@dataclass(frozen=True)
class Reply:
    text: str
    cut_off: bool
    input_tokens: int
    output_tokens: int


class TooManyImagesError(CtxrlError):
    """The server limits the images in a request."""


class ChatModel(Protocol):
    name: str

    def ask(self, question: Question) -> Reply: ...


def insist(
    model: ChatModel,
    question: Question,
    clean: Callable[[Any], Any],
    on_reply: Callable[[Reply], None] = lambda reply: None,
    afterword: str = "",
) -> Any:
    """Ask, saying each time what was wrong with the last reply, until `clean` accepts its value."""
    fault = ""
    for attempt in range(question.attempt, question.attempt + ATTEMPTS):
        text = question.text + (fault and templates.correction(fault))
        reply = model.ask(replace(question, text=text, attempt=attempt))
        on_reply(reply)
        try:
            return clean(extract(reply.text, question.key))
        except BadReplyError as error:
            fault = "it was cut off" if reply.cut_off else str(error) if reply.text else "it was empty"
    advice = "; raise --vlm-tokens" if reply.cut_off else ""
    raise CtxrlError(f"{model.name} gave no usable reply in {ATTEMPTS} tries: {fault}{advice}{afterword}")
