"""A vision-language model from the Hugging Face hub or a folder, run in this process."""

import threading
from typing import Any

import torch
from PIL import Image

from ctxrl.backends import gpus
from ctxrl.backends.devices import choose_device
from ctxrl.backends.hub import TOKENIZER_FILES, load_pretrained
from ctxrl.backends.vlms.chat import Question, Reply
from ctxrl.core.settings import VlmSettings

TOKENS = 256


class LocalChat:
    def __init__(self, model: str, settings: VlmSettings, device: str) -> None:
        self.name, self._tokens, self._device = model, settings.vlm_tokens or TOKENS, choose_device(device)
        self._busy = threading.Lock()

        def load(transformers: Any, arguments: dict[str, Any]) -> tuple[Any, Any]:
            processor = transformers.AutoProcessor.from_pretrained(**arguments)
            dtype = "auto" if self._device.type == "cuda" else torch.float32
            return processor, transformers.AutoModelForImageTextToText.from_pretrained(
                **arguments, dtype=dtype
            )

        self._processor, self._model = load_pretrained("the VLM", model, TOKENIZER_FILES, load)
        if self._device.type == "cuda":
            gpus.claim_more(self._model.get_memory_footprint())
        self._model.to(self._device)
        if hasattr(self._processor.image_processor, "do_image_splitting"):
            self._processor.image_processor.do_image_splitting = False  # It would cut a small frame into 17.

    def ask(self, question: Question) -> Reply:
        content = [
            *({"type": "image"} for _ in question.images),
            {"type": "text", "text": f"{question.role}\n{question.text}"},
        ]
        prompt = self._processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        # There is no schema to enforce here, so the answer is begun for the model, unless it thinks first.
        item = question.schema.get("items", question.schema)
        opening = (
            f'{{"{question.key}": ' + "[" * (item is not question.schema) + '"' * (item["type"] == "string")
        )
        opening = "" if prompt.rstrip().endswith("<think>") else opening
        images = [Image.fromarray(image) for image in question.images] or None
        with self._busy:
            inputs = self._processor(text=prompt + opening, images=images, return_tensors="pt").to(
                self._device
            )
            torch.manual_seed(question.attempt)
            output = self._model.generate(
                **inputs, max_new_tokens=self._tokens, do_sample=question.attempt > 0
            )
            given = inputs["input_ids"].shape[1]
            written = output[0, given:]
            text = opening + self._processor.decode(written, skip_special_tokens=True)
        return Reply(text, len(written) >= self._tokens, given, len(written))
