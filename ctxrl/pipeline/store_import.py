"""Demonstration files become a store, with what the simulator and the user can add to them."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ctxrl.backends.sims.revisit import Revisit, can_revisit, run_revisit
from ctxrl.backends.tasks import resolve_tasks, robot_driver
from ctxrl.backends.workers.local import LocalWorkers
from ctxrl.core.episode import Episode, Summary
from ctxrl.core.errors import UsageError, nearest
from ctxrl.core.evaluation import tally
from ctxrl.core.protocols import Task, View, is_image
from ctxrl.core.utils.progress import progress
from ctxrl.datasets import lerobot
from ctxrl.datasets.artifact import MANIFEST, Artifact, produce
from ctxrl.datasets.demo_file import DemoFile
from ctxrl.datasets.lineage import open_store, require_one_convention
from ctxrl.datasets.recordings import Recording
from ctxrl.pipeline.commands import StoreImportOptions
from ctxrl.pipeline.dataset_folders import DatasetFolder, is_dataset

log = logging.getLogger(__name__)

COMMAND = "store import"


def store_import(options: StoreImportOptions) -> dict[str, Any]:
    artifact = Import(options).into(options.out)
    return {"path": str(artifact.path), **(artifact.manifest.results or {})}


def open_or_import(given: str) -> Artifact:
    """A store to learn from. A file is imported under runs/, and again only if its content changes."""
    path = Path(given).expanduser()
    is_file = path.is_file() and path.name != MANIFEST
    if is_file or (
        not (path / MANIFEST).exists() and (any(path.glob("*.hdf5")) or (path / lerobot.INFO).exists())
    ):
        job = Import(StoreImportOptions(files=[given]))
        out = Path("runs", f"{path.resolve().stem[:100]}-import-{job.identifier[:8]}")
        finished = (out / MANIFEST).exists() and Artifact.open(out).manifest.results is not None
        artifact = Artifact.open(out) if finished else job.into(out)
        log.info("%s is imported as %s", given, artifact.path)
    else:
        artifact = Artifact.open(given)
    if artifact.manifest.command == COMMAND:
        _require_learnable(artifact.require("store"), given)
    return artifact


def _require_learnable(artifact: Artifact, given: str) -> None:
    store = open_store(artifact)
    if not (labelled := [summary for summary in store.summaries() if summary.labelled]):
        raise UsageError(
            f"nothing says how the episodes of {given} ended; "
            "if they succeeded, use 'ctxrl store import FILE --outcome success'"
        )
    if not store.read(labelled[0], images=True).obs:
        raise UsageError(f"{given} holds no observations, and no simulator here could work them out")


@dataclass
class _Source:
    file: Recording
    task: Task | None  # If ctxrl knows it.
    obstacle: str  # Why the simulator cannot load its states, if it cannot.
    mismatches: list[str] = field(default_factory=list)  # The same, for single episodes.


class Import:
    def __init__(self, options: StoreImportOptions) -> None:
        self.options = options
        self._stated = _stated_task(options.task) if options.task else None
        files = [self._open(path) for path in _paths(options.files)]
        self._sources = [self._source(file) for file in {file.digest: file for file in files}.values()]
        self._planned = self._plan()
        summaries = [summary for _, _, summary in self._planned]
        require_one_convention(summaries)
        unset = [name for name in ("convention", "camera") if not getattr(options, name)]
        if "image_size" not in options.model_fields_set and not all(
            isinstance(file, DemoFile) for file in files
        ):
            unset.append("image_size")  # A dataset's frames keep their size.
        self._settings = options.model_dump(mode="json", exclude={"out", *unset}) | {
            "task": list(dict.fromkeys(summary.task for summary in summaries)),
            "files": [
                {
                    "sha256": source.file.digest,
                    "dialect": source.file.header.dialect,
                    "shift": source.file.header.shift,
                    "simulated": not source.obstacle,
                }
                for source in self._sources
            ],
        }
        # From the content, so that a run which began on a file resumes from any directory.
        self.identifier = hashlib.sha256(json.dumps(self._settings).encode()).hexdigest()[:32]
        self._overruled = 0

    def into(self, out: Path | None) -> Artifact:
        with produce(out, COMMAND, "store", self._settings, {}, identifier=self.identifier) as artifact:
            store = open_store(artifact)
            with LocalWorkers(1) as simulator, progress("episodes", len(self._planned)) as update:
                for done, (source, name, summary) in enumerate(self._planned, 1):
                    if store.path(summary).exists():
                        continue
                    if isinstance(source.file, DemoFile) and source.file.header.dialect == "ctxrl":
                        source.file.restore(name, summary, store)
                    else:
                        store.add(self._episode(source, name, summary, simulator))
                    update(done, "")
            counts = artifact.finish(tally(store.summaries()))
        for source in self._sources:
            log.info("%s: %s", source.file.path.name, "; ".join(_notes(source)))
        if self._overruled:
            log.warning("the simulator disagrees with the stated outcome of %d episodes", self._overruled)
        if unknown := counts.get("unlabelled"):
            log.warning(
                "%d episodes have an unknown outcome, and nothing learns from them; see --outcome", unknown
            )
        return artifact

    def _open(self, path: Path) -> Recording:
        options = self.options
        if path.is_dir():
            return DatasetFolder(path, options, self._stated)
        if options.convention or options.camera:
            raise UsageError(
                f"--convention and --camera are for LeRobot's and Bridge's folders, and {path} is a file"
            )
        if "image_size" in options.model_fields_set and options.obs != "pixels":
            raise UsageError("--image-size has no effect without --obs pixels")
        return DemoFile(path, options.split)

    def _source(self, file: Recording) -> _Source:
        options, header = self.options, file.header
        if header.dialect == "ctxrl":
            if options.task or options.prompt or options.outcome or options.obs == "pixels":
                raise UsageError(
                    f"{file.path} is ctxrl's own, so --task, --prompt, --outcome and --obs do not apply"
                )
            return _Source(file, None, "it needs nothing added")
        task, obstacle = (self._stated, "") if self._stated else _find_task(header.tasks)
        if task and robot_driver(task.name):  # Its convention comes with the --arm of a later run.
            obstacle = "it is of a real arm"
        elif task:
            convention = header.action_convention or task.action_convention
            if (convention, file.action_size) != (task.action_convention, task.action_size):
                obstacle = (
                    f"it acts in {convention!r} with {file.action_size} numbers, "
                    f"but {task.name} takes {task.action_convention!r} with {task.action_size}"
                )
                if options.task:
                    raise UsageError(f"{file.path} is not of that task: {obstacle}")
            elif not isinstance(file, DemoFile):
                obstacle = "it holds no simulator's states"
            elif not (can_revisit(task.name) and header.panda):
                obstacle = "only a Panda's states in LIBERO or robosuite can be loaded"
            elif not options.simulate:
                obstacle = "--no-simulate was given"
        self._require_rendering(file, obstacle)
        return _Source(file, task, obstacle)

    def _require_rendering(self, file: Recording, obstacle: str) -> None:
        if obstacle and self.options.obs == "pixels":
            raise UsageError(f"cannot render {file.path}: {obstacle}")

    def _plan(self) -> list[tuple[_Source, str, Summary]]:
        """Each episode's name in its file, and its summary in the store."""
        planned, first_free = [], Counter[str]()
        for source in self._sources:
            offsets = first_free.copy()  # A later file of the same task carries on its numbering.
            for name, summary in source.file.summaries.items():
                if task := source.task:
                    summary = replace(
                        summary,
                        task=task.name,
                        prompt=task.instruction or summary.prompt,  # An arm has no instruction of its own.
                        original_prompt=task.instruction or summary.prompt,
                        action_convention=source.file.header.action_convention or task.action_convention,
                    )
                if prompt := self.options.prompt:
                    summary = replace(
                        summary, prompt=prompt, original_prompt=(task and task.instruction) or prompt
                    )
                if self.options.outcome and summary.outcome == "unknown":
                    summary = replace(summary, outcome=self.options.outcome, labelled_by="operator")
                first = offsets[summary.task] + summary.index
                summary = replace(
                    summary, index=first if isinstance(source.file, DemoFile) else first_free[summary.task]
                )
                first_free[summary.task] = max(first_free[summary.task], summary.index + 1)
                planned.append((source, name, summary))
        return planned

    def _episode(self, source: _Source, name: str, summary: Summary, simulator: LocalWorkers) -> Episode:
        episode = source.file.read(name, summary)
        if source.obstacle or not (source.task and isinstance(source.file, DemoFile)):
            return episode
        view, scene = View(self.options.obs, self.options.image_size), source.file.scene(name)
        seen = run_revisit(
            Revisit(source.task, view, summary, episode.states, episode.actions, scene), simulator
        )
        if seen.mismatch:
            self._require_rendering(source.file, seen.mismatch)
            source.mismatches.append(f"{name}: {seen.mismatch}")
            return episode
        # The simulator's own keys and layout, which are what a policy will meet there.
        episode.obs = {key: rows for key, rows in episode.obs.items() if is_image(key)} | seen.obs
        if summary.outcome == "unknown":
            episode.summary = replace(summary, outcome=seen.outcome)
        elif seen.outcome not in ("unknown", summary.outcome):
            self._overruled += 1
        return episode


def _paths(given: Sequence[str]) -> list[Path]:
    paths = []
    for path in (Path(item).expanduser() for item in given):
        if not path.exists():
            nearby = [str(found) for found in path.parent.glob("*.h*5")]
            hint = f"; the nearest is {nearest(str(path), nearby)}" if nearby else ""
            raise UsageError(f"{path} does not exist{hint}")
        found = [path] if path.is_file() else sorted([*path.glob("[!.]*.hdf5"), *path.glob("[!.]*.h5")])
        if not (found or is_dataset(path)):
            raise UsageError(f"{path} holds no .hdf5 or .h5 files, LeRobot dataset or Bridge trajectories")
        paths += found or [path]
    return paths


def _stated_task(spec: str) -> Task:
    task, *others = resolve_tasks([spec])
    if others:
        raise UsageError(f"--task takes one task here, and {spec} has {1 + len(others)}")
    return task


def _find_task(names: Sequence[str]) -> tuple[Task | None, str]:
    """The first of `names` that a simulator here has, or else why there is none."""
    reasons = []
    for name in filter(can_revisit, names):
        try:
            if found := [task for task in resolve_tasks([name]) if task.name == name]:
                return found[0], ""
        except UsageError as error:
            reasons.append(str(error))
    return None, reasons[0] if reasons else f"ctxrl has no simulator for {names[0]}"


def _notes(source: _Source) -> Iterator[str]:
    file, header, mismatches = source.file, source.file.header, source.mismatches
    yield f"{len(file.summaries)} episodes in {header.dialect}'s layout"
    if header.shift:
        yield "observations followed their actions, so each now goes with the next one"
    if header.dialect == "lerobot" and not header.action_convention:
        yield "its actions fit no task until --convention says what they mean"
    if file.left_out:
        yield f"left out {', '.join(sorted(file.left_out))}"
    if mismatches:
        yield f"{len(mismatches)} not simulated, such as {mismatches[0]}"
    elif header.dialect != "ctxrl":
        yield f"not simulated: {source.obstacle}" if source.obstacle else "states loaded in the simulator"
