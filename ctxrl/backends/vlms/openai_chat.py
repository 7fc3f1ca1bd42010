"""A chat model on OpenAI, or on any server that speaks its API."""

import base64
import io
import os
import re
from typing import Any

import numpy as np
import openai
from PIL import Image

from ctxrl.backends.vlms.chat import Question, Reply, TooManyImagesError
from ctxrl.core.errors import BusyError, CtxrlError, UsageError
from ctxrl.core.settings import VlmSettings

RETRIES = 3  # The SDK's own, with backoff, on timeouts, 429s and server faults.
TOKENS = 4096
SHORTEST_SECRET = 8  # Local servers take a word such as "none", which must not vanish from replies.


def _picture(image: np.ndarray) -> dict[str, Any]:
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "JPEG", quality=90)
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"},
    }


class OpenAiChat:
    def __init__(self, model: str, settings: VlmSettings) -> None:
        self.name, self._tokens = model, settings.vlm_tokens or TOKENS
        self._key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not self._key and not os.environ.get("OPENAI_BASE_URL"):
            raise UsageError("openai:MODEL needs OPENAI_API_KEY, or OPENAI_BASE_URL for a server of your own")
        if not (self._key.isascii() and self._key.isprintable()):
            raise UsageError("OPENAI_API_KEY holds a character that no key has; copy it again")
        self._client = openai.OpenAI(
            api_key=self._key or "none", timeout=settings.vlm_timeout, max_retries=RETRIES
        )
        self._takes_schemas = True

    def ask(self, question: Question) -> Reply:
        with_schema = self._takes_schemas
        try:
            return self._complete(question, with_schema)
        except openai.APIStatusError as error:
            said = f"{self.name} answered {error.status_code}: {self._redact(error.message)[:300]}"
            if (
                error.status_code in (400, 422, 501)
                and with_schema
                and re.search("response_format|schema", said)
            ):
                self._takes_schemas = False
                return self.ask(question)
            if error.status_code == 400 and len(question.images) > 1 and "image" in said.lower():
                raise TooManyImagesError(said) from None
            busy = error.status_code in (408, 409, 429) or error.status_code >= 500
            raise (BusyError if busy else UsageError)(f"{said}; the rollouts so far are kept") from None
        except openai.APIConnectionError as error:
            fault = "timed out" if isinstance(error, openai.APITimeoutError) else "could not be reached"
            raise BusyError(
                f"the VLM server at {self._client.base_url.host} {fault} {RETRIES + 1} times; "
                "the rollouts so far are kept"
            ) from None
        except (AttributeError, TypeError, ValueError):
            raise CtxrlError(
                "the VLM server's reply is not a chat completion; check OPENAI_BASE_URL"
            ) from None

    def _complete(self, question: Question, with_schema: bool) -> Reply:
        content = [*map(_picture, question.images), {"type": "text", "text": question.text}]
        request: dict[str, Any] = {
            "model": self.name,
            "messages": [{"role": "system", "content": question.role}, {"role": "user", "content": content}],
            "max_completion_tokens": self._tokens,
        }
        if with_schema:
            schema = {
                "type": "object",
                "properties": {question.key: question.schema},
                "required": [question.key],
                "additionalProperties": False,
            }
            described = {"name": question.key, "strict": True, "schema": schema}
            request["response_format"] = {"type": "json_schema", "json_schema": described}
        completion = self._client.chat.completions.create(**request)
        choice, usage = next(iter(completion.choices), None), completion.usage
        return Reply(
            text=self._redact((choice and choice.message.content) or ""),
            cut_off=bool(choice and choice.finish_reason == "length"),
            input_tokens=(usage and usage.prompt_tokens) or 0,
            output_tokens=(usage and usage.completion_tokens) or 0,
        )

    def _redact(self, text: str) -> str:
        """Servers do echo keys back."""
        return text.replace(self._key, "[key]") if len(self._key) >= SHORTEST_SECRET else text
