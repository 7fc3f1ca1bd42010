"""What a served policy announces, and how it answers a batch of requests."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ctxrl.backends import openpi_keys
from ctxrl.backends.policies.openpi.client import Announcement
from ctxrl.core.errors import CtxrlError, UsageError
from ctxrl.core.nets import flow
from ctxrl.core.protocols import Arrays, NoisePolicy, PlanningPolicy, Policy, is_image, keys_read_by
from ctxrl.core.rollout.jobs import stack

LONGEST_PROMPT = 4096
LARGEST_FRAME = 2048

Answer = dict[str, Any] | Exception


@dataclass(frozen=True)
class Query:
    obs: Arrays
    prompt: str
    rng: np.random.Generator
    noise: np.ndarray | None

    @property
    def layout(self) -> Hashable:
        """Queries with the same layout can be stacked."""
        return frozenset((key, values.shape, values.dtype) for key, values in self.obs.items())


class Service:
    def __init__(self, policy: Policy, seed: int) -> None:
        self._policy, self._rng = policy, np.random.default_rng(seed)
        self.announcement = Announcement(
            identity=policy.identity,
            obs=policy.view.obs,
            image_size=policy.view.image_size,
            obs_keys=keys_read_by(policy),
            action_convention=policy.action_convention,
            instructions=list(policy.instructions),
            replan=policy.replan if isinstance(policy, PlanningPolicy) else None,
            noise_shape=policy.noise_shape if isinstance(policy, NoisePolicy) else None,
        )

    def parse(self, request: dict[str, Any]) -> Query:
        prompt, seed = request.get("prompt"), request.get("seed")
        prompt = prompt.item() if isinstance(prompt, np.ndarray) and prompt.size == 1 else prompt
        prompt = prompt.decode(errors="replace") if isinstance(prompt, bytes) else prompt
        if not isinstance(prompt, str) or len(prompt) > LONGEST_PROMPT:
            raise UsageError(f"a request needs a prompt, as text of at most {LONGEST_PROMPT} characters")
        if seed is not None and (not isinstance(seed, int) or seed < 0):
            raise UsageError("seed must be a whole number, 0 or more")
        rng = self._rng.spawn(1)[0] if seed is None else np.random.default_rng(seed)
        return Query(self._observation(request), prompt, rng, self._noise(request.get("noise"), rng))

    def answer(self, queries: Sequence[Query]) -> list[Answer]:
        groups: dict[Hashable, list[int]] = {}
        for number, query in enumerate(queries):
            groups.setdefault(query.layout, []).append(number)
        answers: dict[int, Answer] = {}
        for numbers in groups.values():
            answers.update(zip(numbers, self._answer_alike([queries[row] for row in numbers]), strict=True))
        return [answers[number] for number in range(len(queries))]

    def _answer_alike(self, queries: Sequence[Query]) -> list[Answer]:
        started = time.monotonic()
        try:
            actions = self._actions(queries)
            if not np.isfinite(actions).all():
                raise CtxrlError("the policy returned an action that is not finite")
        except Exception as error:  # One client's bad request must not fail its neighbours.
            return [error] if len(queries) == 1 else [self._answer_alike([query])[0] for query in queries]
        timing = {"infer_ms": 1000 * (time.monotonic() - started), "batch": len(queries)}
        return [{"actions": row, "policy_timing": timing, "server_timing": timing} for row in actions]

    def _actions(self, queries: Sequence[Query]) -> np.ndarray:
        policy = self._policy
        obs, prompts = stack([query.obs for query in queries]), [query.prompt for query in queries]
        if not isinstance(policy, NoisePolicy):
            return policy.act(obs, prompts, [query.rng for query in queries])["actions"]
        decode = policy.plan if isinstance(policy, PlanningPolicy) else policy.decode
        return decode(obs, prompts, np.array([query.noise for query in queries], np.float32))

    def _observation(self, request: dict[str, Any]) -> Arrays:
        arrays = {
            key: _numbers(values, key)
            for key, values in request.items()
            if isinstance(key, str)
            and key not in ("prompt", "noise")
            and isinstance(values, np.ndarray | list)
        }
        obs = openpi_keys.from_openpi(arrays)
        keys = self.announcement.obs_keys or list(obs)
        if missing := [key for key in keys if key not in obs]:
            raise UsageError(f"the request lacks {', '.join(openpi_keys.openpi_names(missing))}")
        if any(is_image(key) and max(obs[key].shape, default=0) > LARGEST_FRAME for key in keys):
            raise UsageError(f"a frame is over {LARGEST_FRAME} pixels on a side")
        return {key: obs[key] for key in keys}

    def _noise(self, given: object, rng: np.random.Generator) -> np.ndarray | None:
        shape = self.announcement.noise_shape
        if given is None:
            return flow.draw_noise([rng], shape)[0] if shape else None
        if not shape:
            raise UsageError("this policy takes no noise; send a seed to make it repeatable")
        if (noise := _numbers(given, "noise")).shape != shape:
            raise UsageError(f"noise must have the shape {list(shape)}, not {list(noise.shape)}")
        return noise


def _numbers(values: object, key: str) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError:
        array = np.array(np.nan)
    if array.dtype.kind not in "biuf" or (array.dtype.kind == "f" and not np.isfinite(array).all()):
        raise UsageError(f"{key:.100} must be an array of finite numbers")
    return array
