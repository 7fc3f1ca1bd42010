"""A person who presses keys. They come from the terminal itself, so standard input stays free."""

import contextlib
import os
import select
import sys
import termios
import tty
from collections.abc import Iterator

from ctxrl.backends.robots.pictures import picture_file
from ctxrl.core.episode import Episode, EpisodeStore, Label, Plan, Verdict
from ctxrl.core.errors import UsageError
from ctxrl.core.rollout.real_robot import StoppedError

TERMINAL = "/dev/tty"
VERDICTS: dict[str, Verdict] = {"s": "success", "f": "failure", "d": "discarded"}
ENTER, STOP = "\n", "q"
CHOICES = "[s]uccess, [f]ailure, [d]iscard, or [q] to stop"


def require_terminal(otherwise: str) -> None:
    try:
        os.close(os.open(TERMINAL, os.O_RDWR))
    except OSError:
        raise UsageError(f"there is no terminal to read an operator's keys from; give {otherwise}") from None


@contextlib.contextmanager
def at_terminal() -> Iterator["Operator"]:
    terminal = os.open(TERMINAL, os.O_RDWR)
    modes = termios.tcgetattr(terminal)
    try:
        yield Operator(terminal)
    finally:
        with contextlib.suppress(termios.error):  # It may have hung up.
            termios.tcsetattr(terminal, termios.TCSAFLUSH, modes)
        os.close(terminal)


class Operator:
    def __init__(self, terminal: int) -> None:
        self._terminal = terminal
        self._listen()

    def clear(self) -> None:
        self._ask("Stand clear. [Enter] sends the arm to its start pose, and [q] stops.", ENTER)

    def set_scene(self, plan: Plan) -> None:
        self._ask(
            f"Set the scene for {plan.task.instruction!r}, and stand clear. "
            f"[Enter] starts episode {plan.index}, and [q] stops.",
            ENTER,
        )

    def label(self, episode: Episode, store: EpisodeStore, just_ended: bool) -> Label:
        question = f"Episode {episode.summary.index}, {episode.summary.original_prompt!r}: {CHOICES}?"
        with picture_file(episode) as path:
            shown = question if just_ended else f"Its first and last frames are in {path}\n{question}"
            return Label(VERDICTS[self._ask(shown, "".join(VERDICTS))], "operator")

    def early_label(self) -> Label | None:
        key = self._pressed("".join(VERDICTS), seconds=0)
        return Label(VERDICTS[key], "operator") if key else None

    def _listen(self) -> None:
        """Keys count without Enter. Those typed ahead are dropped: they answer no question that was seen."""
        tty.setcbreak(self._terminal, termios.TCSAFLUSH)

    def _ask(self, question: str, keys: str) -> str:
        self._listen()
        if sys.stderr.isatty():  # Where a progress bar knows to make room.
            print(question, file=sys.stderr, flush=True)
        else:
            os.write(self._terminal, f"{question}\n".encode())
        while not (key := self._pressed(keys, seconds=None)):
            pass
        return key

    def _pressed(self, keys: str, seconds: float | None) -> str | None:
        if not select.select([self._terminal], [], [], seconds)[0]:
            return None
        typed = os.read(self._terminal, 1024).decode(errors="replace")
        if not typed:
            raise StoppedError("the terminal has closed")
        # An arrow or a function key is an escape followed by letters.
        letters = typed.partition("\x1b")[0].lower().replace("\r", ENTER)
        if STOP in letters:
            raise StoppedError("stopped by the operator")
        return next((letter for letter in letters if letter in keys), None)
