"""Lists of prompts as plain text: one to a line, under optional `[task]` headings, with `#` comment lines."""

import logging
from collections.abc import Sequence
from pathlib import Path

from ctxrl.core.errors import UsageError, unknown
from ctxrl.core.files import read_text, write_text
from ctxrl.core.prompts import tidy_prompt
from ctxrl.core.protocols import Trial

log = logging.getLogger(__name__)

POOL = "pool.txt"
MOST_PROMPTS = 1000  # For each task.
HEADER = (
    "# Prompts that succeeded, best first. finetune reads this file: add, remove or reorder lines freely."
)


def read_prompts(path: Path, tasks: Sequence[str]) -> dict[str, list[str]]:
    """Each task's prompts. Those above the first heading are for every task."""
    sections: dict[str | None, list[str]] = {None: []}
    current = sections[None]
    for number, raw in enumerate(read_text(path).splitlines(), 1):
        try:
            line = "" if raw.lstrip().startswith("#") else tidy_prompt(raw)
        except ValueError as error:
            raise UsageError(f"{path}, line {number}: {error}") from None
        if line.startswith("[") and line.endswith("]"):
            current = sections.setdefault(line[1:-1].strip(), [])
        elif line:
            current.append(line)
    headings = [heading for heading in sections if heading is not None]
    if headings and not set(headings) & set(tasks):
        raise unknown(f"task in {path}:", headings[0], tasks)
    prompts = {task: list(dict.fromkeys(sections.get(task, []) + sections[None])) for task in tasks}
    if max(map(len, prompts.values())) > MOST_PROMPTS:
        raise UsageError(f"{path} is over the limit of {MOST_PROMPTS} prompts for a task")
    return prompts


def write_pool(directory: Path, tasks: Sequence[str], pool: Sequence[Trial]) -> None:
    lines = [HEADER]
    for task in tasks:
        lines += ["", f"[{task}]"]
        for trial in (trial for trial in pool if trial.task == task):
            lines += [f"# {trial.successes} of {trial.episodes}. {trial.summary}".rstrip(), trial.prompt]
    text, path, unedited = "\n".join(lines) + "\n", directory / POOL, directory / f".{POOL}"
    previous = read_text(unedited) if unedited.exists() else None
    if not path.exists() or read_text(path) in (previous, text):
        write_text(path, text)
    elif text != previous:
        write_text(directory / "pool.new.txt", text)
        log.warning("%s has your edits and stays as it is; the longer search's pool is in pool.new.txt", path)
    write_text(unedited, text)
