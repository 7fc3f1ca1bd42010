"""What the Python functions return. The attributes are the keys that the commands print with --json."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from ctxrl.core.protocols import Trial

Interval = tuple[float, float]


class Result(BaseModel):
    """Keys that only some runs have, such as an arm's `aborted`, are attributes too."""

    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)


class Saved(Result):
    """It stands for its folder, as the input of another function."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)


class Rate(Result):
    success_rate: float | None
    ci95: Interval
    successes: int
    episodes: int


class Score(Rate):
    errors: int
    env_steps: int
    success_bounds: Interval | None = None
    start_states: int | None = None


class Collected(Saved):
    episodes: int
    steps: int
    successes: int
    errors: int
    tasks: list[str]


class Pretrained(Saved):
    policy: str
    episodes: int
    loss: float


class Searched(Saved):
    pool: list[Trial]
    tried: list[Trial]
    env_steps: int
    episodes: int
    successes: int
    errors: int
    vlm: dict[str, int] | None = None


class TrainedDiscriminator(Saved):
    heldout_auc: float | None
    time_only_auc: float | None = None
    calibration_error: float | None = None
    clipped_share: float | None = None


class Change(Result):
    before: Rate
    after: Rate
    difference: float | None
    ci95: Interval
    handed_on: Literal["finetuned", "base"] | None = None
    per_task: dict[str, "Change"] = {}


class Finetuned(Saved):
    policy: str
    env_steps: int
    reused_env_steps: int
    cloned_episodes: int
    drawn_frames: int = 0
    simulator_help: list[str] | None = None
    errors: int
    learner: str | None = None
    change: Change | None = None
    curve: list[Score]


class Evaluation(Score, Saved):
    per_task: dict[str, Score]
    tiers: dict[str, Score] | None = None
    passed: bool | None = None
    checkpoint: str | None = None
    history: list[Score] | None = None


class Comparison(Result):
    pairs: int
    a: Score
    b: Score
    only_a: int
    only_b: int
    difference: float
    ci95: Interval
    p_value: float
    per_task: dict[str, "Comparison"] = {}
