"""Prompts as PaliGemma's tokens."""

import os
from pathlib import Path

import numpy as np
import sentencepiece

from ctxrl.backends.hub import locate
from ctxrl.backends.openpi_keys import STATE_SIZE
from ctxrl.backends.policies.pi05.recipe import Recipe
from ctxrl.core.errors import UsageError

Tokens = tuple[int, ...]

FILE_NAMES = ("paligemma_tokenizer.model", "tokenizer.model")
ON_THE_HUB = "google/paligemma-3b-pt-224"
ADVICE = (
    "download https://storage.googleapis.com/big_vision/paligemma_tokenizer.model, "
    "and give it as tokenizer=FILE"
)
BIN_EDGES = np.linspace(-1, 1, 257)[:-1]
PADDED_STATE = 32


class Prompter:
    def __init__(self, path: Path, recipe: Recipe, vocabulary: int) -> None:
        self.path, self._recipe = path, recipe
        try:
            self._pieces = sentencepiece.SentencePieceProcessor(model_file=str(path))
        except (OSError, RuntimeError) as error:
            raise UsageError(f"{path} is not a SentencePiece tokenizer; {ADVICE}") from error
        if len(self._pieces) != vocabulary:
            raise UsageError(f"{path} has {len(self._pieces)} tokens, but the weights {vocabulary}; {ADVICE}")

    def encode(self, prompt: str, state: np.ndarray) -> Tokens:
        """`state` is normalised."""
        task = prompt.strip().replace("_", " ").replace("\n", " ")
        if self._recipe.prompt == "task":
            tokens = self._pieces.encode(task, add_bos=True) + self._pieces.encode("\n")
        else:
            if self._recipe.prompt == "padded_state":
                state = np.pad(state, (0, PADDED_STATE - len(state)))
            bins = " ".join(str(number - 1) for number in np.digitize(state, BIN_EDGES))
            tokens = self._pieces.encode(f"Task: {task}, State: {bins};\nAction: ", add_bos=True)
        if len(tokens) > self._recipe.token_limit:  # Cutting it would drop the state and the cue to act.
            raise UsageError(
                f"the prompt {prompt[:40]!r}... takes {len(tokens)} tokens, and the checkpoint reads at most "
                f"{self._recipe.token_limit}; shorten it (--prompt)"
            )
        return tuple(tokens)

    def check(self, prompt: str) -> None:
        """Refuse a prompt that would be too long in any state. Digits are tokens, so 255 is a longest bin."""
        self.encode(prompt, np.ones(STATE_SIZE))


def find_tokenizer(folder: Path, given: str | None) -> Path:
    """The one given; or else the checkpoint's, the one that openpi has cached, or the Hub's."""
    openpi_cache = Path(os.environ.get("OPENPI_DATA_HOME", "~/.cache/openpi")).expanduser() / "big_vision"
    if not given and (found := _within(folder) or _within(openpi_cache)):
        return found
    try:
        path = locate(given or ON_THE_HUB, FILE_NAMES, "the tokenizer")
    except UsageError as error:
        problem = (
            error if given else f"{folder} holds no tokenizer, and {ON_THE_HUB} is gated or out of reach"
        )
        raise UsageError(f"{problem}; {ADVICE}") from error
    if found := path if path.is_file() else _within(path):
        return found
    raise UsageError(f"{path} holds no {FILE_NAMES[1]}; {ADVICE}")


def _within(folder: Path) -> Path | None:
    return next((folder / name for name in FILE_NAMES if (folder / name).is_file()), None)
