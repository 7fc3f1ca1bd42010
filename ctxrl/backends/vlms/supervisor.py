"""A VLM as PDE's supervisor: it describes each prompt's rollouts, then proposes from those sentences."""

import hashlib
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ctxrl.backends.vlms import templates
from ctxrl.backends.vlms.chat import ChatModel, Question, Reply, TooManyImagesError, insist
from ctxrl.backends.vlms.replies import clean_progress, clean_proposals, clean_summary
from ctxrl.core.files import read_json, write_json
from ctxrl.core.protocols import Clip, Task, Trial

CALLS_AT_ONCE = 4
TILES_PER_ROW = 4
USAGE = ("calls", "input_tokens", "output_tokens")
ANSWERS: dict[str, dict[str, Any]] = {
    "summary": {"type": "string"},
    "new_prompts": {"type": "array", "items": {"type": "string"}},
    "progress": {"type": "array", "items": {"type": "number"}},
}


def tile(frames: np.ndarray) -> np.ndarray:
    """Frames [n, height, width, 3] as one image, row by row."""
    padded = np.concatenate([frames, np.zeros_like(frames[: -len(frames) % TILES_PER_ROW])])
    return np.vstack([np.hstack(list(row)) for row in np.split(padded, len(padded) // TILES_PER_ROW)])


class VlmSupervisor:
    """Each question has a file in `directory`, with its cost and its answer, so that none is asked twice."""

    def __init__(self, model: ChatModel, directory: Path, most_images: int) -> None:
        self._model, self._directory, self._most_images = model, directory, most_images
        self._turns = threading.Semaphore(CALLS_AT_ONCE)

    def summarise(self, task: Task, prompt: str, clips: Sequence[Clip]) -> str:
        text = templates.summary_question(task, prompt, clips)
        frames = np.concatenate([clip.frames for clip in clips])
        return self._look(task.name, text, frames, "summary", clean_summary)

    def propose(self, task: Task, history: Sequence[Trial], count: int) -> list[str]:
        text, tried = templates.proposal_question(task, history, count), [trial.prompt for trial in history]
        return self._answer(
            task.name, text, [], "new_prompts", lambda value: clean_proposals(value, tried, count)
        )

    def progress(self, instruction: str, frames: np.ndarray) -> list[float]:
        topic, count = hashlib.sha256(frames.tobytes()).hexdigest(), len(frames) - 1
        text = templates.progress_question(instruction, count)
        return self._look(topic, text, frames, "progress", lambda value: clean_progress(value, count))

    def usage(self) -> dict[str, int]:
        records = [read_json(path) for path in self._directory.glob("*.json")]
        return {name: sum(record[name] for record in records) for name in USAGE}

    def _look(self, topic: str, text: str, frames: np.ndarray, key: str, clean: Callable[[Any], Any]) -> Any:
        if len(frames) <= self._most_images:
            try:
                return self._answer(topic, text, list(frames), key, clean)
            except TooManyImagesError:
                self._most_images = 1
        return self._answer(topic, text, [tile(frames)], key, clean)

    def _answer(
        self, topic: str, text: str, images: list[np.ndarray], key: str, clean: Callable[[Any], Any]
    ) -> Any:
        path = self._directory / f"{hashlib.sha256(f'{topic} {text}'.encode()).hexdigest()[:20]}.json"
        record: dict[str, Any] = (
            read_json(path) if path.exists() else {"question": text, **dict.fromkeys(USAGE, 0)}
        )

        def count(reply: Reply) -> None:
            for name, spent in zip(USAGE, (1, reply.input_tokens, reply.output_tokens), strict=True):
                record[name] += spent
            record["last_reply"] = reply.text[-2000:]
            write_json(path, record)

        if "answer" not in record:
            question = Question(templates.ROLE, text, images, key, ANSWERS[key], record["calls"])
            kept = f". The rollouts are kept: repeat the command with --out {self._directory.parent}"
            with self._turns:
                record["answer"] = insist(self._model, question, clean, count, kept)
            write_json(path, record)
        return record["answer"]
