"""What the methods need from environments, policies and prompt proposers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np

if TYPE_CHECKING:
    import torch

Arrays = dict[str, np.ndarray]
ObsMode = Literal["state", "pixels"]


TURN = "ctxrl/turn"  # Shown to a policy with memory: who plays the row, and how many decisions it has had.


def is_image(key: str) -> bool:
    return key.endswith("_image")


class Goal(NamedTuple):
    deed: str  # Such as "put" or "open".
    thing: int  # An object's number.
    support: int  # What it is put on or in, or else the table's number.
    region: str  # Which part of that support, or of the thing that is worked.


@dataclass(frozen=True)
class Definition:
    """A user's own task, whole, so that a worker needs none of its files."""

    file: str = field(compare=False)
    text: str
    starts: bytes  # Its start states as an .npy file, if it has any.


@dataclass(frozen=True)
class Task:
    name: str
    instruction: str
    instruction_source: str
    max_steps: int
    official_starts: int
    action_size: int
    action_convention: str  # Actions under different conventions must never be mixed.
    nouns: tuple[str, ...]  # What a viewer would name in the scene.
    parts: tuple[tuple[str, str], ...] = ()  # Such as ("cabinet", "drawer").
    # How far a unit of each of the first six actions takes the hand in a step: metres along x, y and z, then
    # radians about them. With `object_poses` in the state, this lets cloning move successes to other layouts.
    hand_speeds: tuple[float, ...] = ()
    physics: str = ""  # The engine that simulates it, for episodes to record.
    # Pairs of an object's number and that of its support: as an episode begins, and once the task is done.
    start_supports: tuple[tuple[int, int], ...] = ()
    goal_supports: tuple[tuple[int, int], ...] = ()
    # These three come with a `PosableEnv`. Tasks with the same `scene` begin alike.
    scene: str = ""
    objects: tuple[str, ...] = ()  # The kind of each, by its number.
    goals: tuple[Goal, ...] = ()
    action_range: tuple[tuple[float, ...], tuple[float, ...]] = ((-1.0,), (1.0,))  # Lowest, and highest.
    proprioception: tuple[str, ...] = ()  # The keys that a camera policy may read too, if not the usual ones.
    redrawable: bool = False  # Its frames can be drawn again from its stored states.
    other_instructions: tuple[tuple[str, str], ...] = ()  # Each with its source.
    definition: Definition | None = None

    def within(self, steps: int | None) -> Task:
        """The same task, with its episodes ended at that step if it allows more."""
        return replace(self, max_steps=min(self.max_steps, steps or self.max_steps))


@dataclass(frozen=True)
class View:
    """What an environment shows: always its state, and with `pixels` its cameras too."""

    obs: ObsMode = "state"
    image_size: int = 256


class Encoder(Protocol):
    """Turns frames into what a network reads. It is never trained."""

    name: str

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        """[frames, height, width, 3] to [frames, features]."""


class Env(Protocol):
    """One task's world. Images are upright uint8 [height, width, 3], under keys ending in `_image`."""

    init_state: np.ndarray

    def reset(self, seed: int, official_start: int | None) -> Arrays:
        """Begin from one of the benchmark's start states, or from a fresh layout if None."""

    def step(self, action: np.ndarray, observe: bool) -> tuple[Arrays | None, bool]:
        """Act once. Returns the next observation if `observe`, and whether the task is done."""

    def state(self) -> np.ndarray: ...

    def render(self, state: np.ndarray) -> np.ndarray:
        """A frame of a state from the episode that was last reset. Needs a `pixels` view."""

    def close(self) -> None: ...


class PosableEnv(Env, Protocol):
    """A simulator that helps with training. Its state observation is laid out as in `object_poses`."""

    task: Task

    def sense(self) -> Arrays:
        """The observation of this instant, without frames."""

    def look(self, draft: bool) -> Arrays:
        """The frames of this instant. A draft is quicker to draw, and a little different."""

    def load(self, state: np.ndarray, first: Arrays) -> None:
        """Take a stored state, given the first observation of its episode. Only `reset` starts play again."""

    def pose(self, wanted: Arrays) -> bool:
        """Move the loaded state's objects and hand. False if they overlap there, or are out of reach."""

    def has_reached(self, task: Task) -> bool:
        """Whether the goal of another task in this scene holds now."""


@runtime_checkable
class Policy(Protocol):
    """Runs in the main process and serves the workers in batches."""

    view: View
    action_convention: str | None  # None fits any.
    instructions: Sequence[str]  # What it was trained on, if known.
    # Matrix products round differently in other shapes. A policy that states a size always gets that
    # many rows, with an episode always in the same row. None takes whichever requests are waiting.
    batch_size: int | None

    @property
    def identity(self) -> str:
        """A short name that changes whenever the behaviour does."""

    def act(self, obs: Arrays, prompts: Sequence[str], rngs: Sequence[np.random.Generator]) -> Arrays:
        """`actions` [batch, chunk, action], plus any [batch, ...] arrays to keep with each decision.

        All randomness in a row comes from that row's generator.
        """

    def save(self, directory: Path) -> None:
        """Write `policy.json`, which names the family that loads it, and whatever else that needs."""


@runtime_checkable
class NoisePolicy(Policy, Protocol):
    """A policy whose actions are a function of its starting noise."""

    noise_shape: tuple[int, ...]

    def decode(self, obs: Arrays, prompts: Sequence[str], noise: np.ndarray) -> np.ndarray:
        """Actions [batch, chunk, action] from noise [batch, *noise_shape]."""


@runtime_checkable
class PlanningPolicy(NoisePolicy, Protocol):
    """Predicts further than it executes. openpi's clients expect the whole horizon, and cut it themselves."""

    replan: int

    def plan(self, obs: Arrays, prompts: Sequence[str], noise: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class CloningBatch:
    obs: Arrays
    prompts: Sequence[str]
    actions: np.ndarray  # [batch, horizon, action]
    precise: bool = False  # Fit these very episodes closely, with less of any augmentation.


@runtime_checkable
class CloneablePolicy(Policy, Protocol):
    """A policy that can be trained to imitate episodes."""

    horizon: int
    obs_keys: Sequence[str]
    cloning_batch: int
    cloning_rate: float

    def cloning_loss(self, batch: CloningBatch, generator: torch.Generator) -> torch.Tensor: ...

    def trainable_parameters(self) -> list[torch.nn.Parameter]: ...

    def learn_instructions(self, prompts: Sequence[str]) -> None:
        """Add prompts to `instructions`, before training on them."""


@runtime_checkable
class Demonstrator(Protocol):
    """Runs inside a worker, because it reads the simulator's privileged state."""

    @property
    def identity(self) -> str: ...

    def demonstrate(self, env: Env, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, str]]:
        """An action and a caption of the current sub-step, for every step. The episode ends with it."""


@dataclass(frozen=True)
class Trial:
    """How a prompt has fared."""

    task: str
    prompt: str
    successes: int
    episodes: int
    summary: str = ""  # What a supervisor saw the robot do.


@dataclass(frozen=True)
class Clip:
    frames: np.ndarray  # [frames, height, width, 3], upright, from the first state to the last.
    success: bool


class Supervisor(Protocol):
    def propose(self, task: Task, history: Sequence[Trial], count: int) -> list[str]:
        """Up to `count` prompts that are not in `history`."""


@runtime_checkable
class WatchingSupervisor(Supervisor, Protocol):
    def summarise(self, task: Task, prompt: str, clips: Sequence[Clip]) -> str:
        """One sentence. Called from another thread, while rollouts go on."""

    def usage(self) -> dict[str, int]:
        """Calls and tokens so far."""


class ProgressJudge(Protocol):
    def progress(self, instruction: str, frames: np.ndarray) -> Sequence[float]:
        """From 0 to 1, for each frame after the first, which shows the start."""


# What any policy may add, each with the function that asks for it.


@runtime_checkable
class LimitsPrompts(Protocol):
    def check_prompt(self, prompt: str) -> None:
        """Raise UsageError if the prompt is too long."""


def check_prompt(policy: object, prompt: str) -> None:
    if isinstance(policy, LimitsPrompts):
        policy.check_prompt(prompt)


@runtime_checkable
class ReadsKeys(Protocol):
    obs_keys: Sequence[str] | None  # The observations that it reads, if it knows.


def keys_read_by(policy: object) -> list[str] | None:
    return list(policy.obs_keys) if isinstance(policy, ReadsKeys) and policy.obs_keys else None


@runtime_checkable
class Remembers(Protocol):
    has_memory: bool  # Its actions depend on the episode so far. Rows without `TURN` are one episode's.
    history: int  # For cloning it reads that many earlier steps too, under keys such as `KEY/-1`.


def has_memory(policy: object) -> bool:
    return isinstance(policy, Remembers) and policy.has_memory


def history_of(policy: object) -> int:
    return policy.history if isinstance(policy, Remembers) else 0


@runtime_checkable
class EncodesFrames(Protocol):
    encoder: Encoder | None  # It takes this encoder's features in place of frames.


def encoder_of(policy: object) -> Encoder | None:
    return policy.encoder if isinstance(policy, EncodesFrames) else None
