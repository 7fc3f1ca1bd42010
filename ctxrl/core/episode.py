"""An episode: the plan that determines it, and the record that it leaves."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

import numpy as np

from ctxrl.core.protocols import Arrays, Task

Outcome = Literal["success", "failure", "error", "aborted", "unknown", "discarded"]
Verdict = Literal["success", "failure", "discarded"]
Images = bool | Literal["lazy"]  # Whether to read an episode's frames. Lazy ones are read when indexed.

BENCHMARK_MUJOCO = "3.3.7"  # The last release with the contacts that published results had.
REPLAY = "replay"  # As an episode's policy: another task's success was played again.


def derive_seed(*parts: object) -> int:
    """A 32-bit seed that depends on `parts` alone, in any process."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4])


@dataclass(frozen=True)
class Plan:
    task: Task
    index: int
    run_seed: int
    prompt: str
    evaluation: bool = False
    layout: int | None = None  # Lets episodes share a start, to compare prompts. By default, the index.
    stream: str = ""  # Runs in different streams share no layout, even under one seed.
    other_tasks: tuple[Task, ...] = ()  # Of the same scene. The episode notes when it reaches their goals.

    @property
    def seed(self) -> int:
        # Fixtures are placed by this seed, so evaluation must not share it with training.
        layout = self.index if self.layout is None else self.layout
        return derive_seed(self.run_seed, self.task.name, layout, self.stream or self.evaluation)

    @property
    def official_start(self) -> int | None:
        starts = self.task.official_starts
        return self.index % starts if self.evaluation and starts else None

    def rng(self, decision: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, decision + 1])


@dataclass(frozen=True)
class Summary:
    """What is known of an episode without reading its arrays."""

    task: str
    index: int
    prompt: str
    original_prompt: str
    outcome: Outcome
    steps: int
    seed: int
    policy: str
    action_convention: str
    evaluation: bool
    official_start: int | None
    error: str = ""
    labelled_by: str = ""  # operator, command or model. Empty when a simulator decided.
    label_model: str = ""
    corrections: int = 0  # How often a label replaced an earlier one.
    attempt: int = 0  # Aborted episodes count from 1, and leave their index free for another attempt.
    physics: str = ""  # Empty on a real robot, or where it was not recorded.
    proprioception: str = ""  # The keys that were declared, with commas between them.
    dropped_frames: int = 0  # The side of frames that the policy saw, but the store does not hold.
    reached: str = ""  # `other_goals`, as JSON.
    file: str = field(default="", compare=False)  # Its name in the store that listed it. It is not stored.

    @property
    def proprioception_keys(self) -> list[str]:
        return self.proprioception.split(",") if self.proprioception else []

    @property
    def other_goals(self) -> dict[str, int]:
        """The other tasks whose goals it reached, each with the steps that it had taken by then."""
        return json.loads(self.reached or "{}")

    @property
    def success(self) -> bool:
        return self.outcome == "success"

    @property
    def labelled(self) -> bool:
        """Whether the episode says anything about the policy. Only these are counted or trained on."""
        return self.outcome in ("success", "failure")

    @classmethod
    def of(cls, plan: Plan, policy: str, outcome: Outcome, steps: int, error: str = "") -> "Summary":
        return cls(
            task=plan.task.name,
            index=plan.index,
            prompt=plan.prompt,
            original_prompt=plan.task.instruction,
            outcome=outcome,
            steps=steps,
            seed=plan.seed,
            policy=policy,
            action_convention=plan.task.action_convention,
            evaluation=plan.evaluation,
            official_start=plan.official_start,
            error=error,
            physics=plan.task.physics,
            proprioception=",".join(plan.task.proprioception),
        )


@dataclass(frozen=True)
class Label:
    outcome: Verdict
    by: Literal["operator", "command", "model"]
    model: str = ""


@dataclass
class Episode:
    summary: Summary
    init_state: np.ndarray
    actions: np.ndarray  # [steps, action]
    states: np.ndarray  # [steps, state], each from before its action
    obs_steps: np.ndarray  # [observations], the step that each row of `obs` precedes
    obs: Arrays = field(default_factory=dict)
    decisions: Arrays = field(default_factory=dict)  # `steps`, and what the policy kept at each
    captions: list[str] = field(default_factory=list)  # A demonstrator's, one per step
    # A real robot's, once its last action is over.
    final_obs: Arrays = field(default_factory=dict)
    final_state: np.ndarray = field(default_factory=lambda: np.empty(0))

    def decision_rows(self) -> np.ndarray:
        """The observations at which the episode's own policy decided."""
        return np.searchsorted(self.obs_steps, self.decisions["steps"])

    def chunks(self, horizon: int) -> np.ndarray:
        """[observations, horizon, action]: what followed each one. The last action fills in past the end."""
        return self.actions[np.minimum(self.obs_steps[:, None] + np.arange(horizon), len(self.actions) - 1)]


class EpisodeStore(Protocol):
    def find(self, task: str, index: int) -> Summary | None: ...

    def add(self, episode: Episode) -> None:
        """Return only once the episode is safely on disk."""

    def read(self, summary: Summary, images: Images = False) -> Episode: ...

    def path(self, summary: Summary) -> Path: ...

    def aborted(self) -> list[Summary]: ...

    def label(self, summary: Summary, label: Label) -> Summary:
        """Give a stored episode its label, or a new one."""
