"""A chat model on OpenAI, or on any server that speaks its API."""

import base64
import functools
import io
import logging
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
TOKENS, FEWEST_TOKENS = 4096, 256
MOST_LETTERS_PER_TOKEN, FEWEST_IMAGE_TOKENS = 8, 32  # Far past those of any tokenizer or VLM in use.
OVER_CONTEXT = re.compile(r"context.(length|size|window)|max_model_len|maximum model length", re.IGNORECASE)
CONTEXT_ADVICE = "give the server a larger context, or lower --vlm-tokens, --vlm-images or --rounds"
SHORTEST_SECRET = 8  # Local servers take a word such as "none", which must not vanish from replies.


@functools.cache
def _warn(message: str) -> None:
    logging.getLogger(__name__).warning("%s", message)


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
        self._takes_schemas, self._limit_field = True, "max_completion_tokens"

    def ask(self, question: Question) -> Reply:
        sent = self._takes_schemas, self._limit_field, self._tokens
        try:
            return self._checked(question, self._complete(question, *sent))
        except openai.APIStatusError as error:
            said = f"{self.name} answered {error.status_code}: {self._redact(error.message)[:300]}"
            self._adapt(question, error.status_code, said, sent[2])
            if sent != (self._takes_schemas, self._limit_field, self._tokens):
                return self.ask(question)
            if OVER_CONTEXT.search(said):
                raise UsageError(f"{said}; {CONTEXT_ADVICE}; the rollouts so far are kept") from None
            passing = error.status_code in (408, 409, 429) or error.status_code >= 500
            busy = passing and error.status_code != 501 and error.code != "insufficient_quota"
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

    def _adapt(self, question: Question, status: int, said: str, tokens: int) -> None:
        """Change whatever the server objects to, if anything can be."""
        refused, several = status in (400, 413, 422, 501), len(question.images) > 1
        too_long = status == 413 or bool(OVER_CONTEXT.search(said))
        if refused and self._takes_schemas and re.search("response_format|schema", said):
            self._takes_schemas = False
        # Ollama answers 500 to a second image.
        elif several and (too_long or status == 500 or (refused and "image" in said.lower())):
            raise TooManyImagesError(said) from None
        elif too_long and tokens > FEWEST_TOKENS:
            self._tokens = max(tokens // 2, FEWEST_TOKENS)
        elif refused and not too_long and "max_completion_tokens" in said:
            self._limit_field = "max_tokens"

    def _checked(self, question: Question, reply: Reply) -> Reply:
        """Some servers answer 200 though they cut the prompt, or never read the limit on the reply."""
        if reply.output_tokens > self._tokens:
            self._limit_field = "max_tokens"
            _warn(f"{self.name} wrote past --vlm-tokens, so it is now sent as max_tokens")
        least = len(question.role + question.text) / MOST_LETTERS_PER_TOKEN
        several = len(question.images) > 1
        fills_a_context = several and any(0 <= 2**power - reply.input_tokens <= 1 for power in range(11, 18))
        if 0 < reply.input_tokens < least + FEWEST_IMAGE_TOKENS * len(question.images) or fills_a_context:
            problem = f"{self.name} seems to have cut the prompt"
            if several:
                raise TooManyImagesError(problem)
            _warn(f"{problem}; {CONTEXT_ADVICE}")
        return reply

    def _complete(self, question: Question, with_schema: bool, limit_field: str, tokens: int) -> Reply:
        content = [*map(_picture, question.images), {"type": "text", "text": question.text}]
        request: dict[str, Any] = {
            "model": self.name,
            "messages": [{"role": "system", "content": question.role}, {"role": "user", "content": content}],
            limit_field: tokens,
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
