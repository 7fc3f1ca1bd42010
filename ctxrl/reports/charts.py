"""Charts of a run's results."""

import io
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from ctxrl.core.finetune.rounds import BASE_TASKS
from ctxrl.reports.render import data_url

Result = dict[str, Any]

WIDTH = 8
TRACED_TASKS, TRACES_PER_OUTCOME = 10, 20
SCORE_KEYS = {
    "success_rate",
    "pool_success_rate",
    "successes",
    "episodes",
    "errors",
    "env_steps",
    "played",
    "start_states",
}
OUTCOMES: dict[bool, dict[str, Any]] = {
    True: {"color": "C0", "label": "success"},
    False: {"color": "C3", "label": "failure", "ls": "--"},
}


def learning_curve(finetuned: Result, evaluations: Sequence[Result] = (), smallest_round: int = 1) -> Figure:
    """Success in each round. `evaluations` are from before and after the run."""
    figure = Figure(figsize=(WIDTH, 3.6), layout="constrained")
    axes = figure.subplots()
    curve, reused = finetuned["curve"], finetuned["reused_env_steps"]
    if reused:
        axes.axvspan(0, reused, color="0.93", label="earlier episodes, reused")
    if base := [point for point in curve if BASE_TASKS in point]:
        steps, rates = _series(base, "success_rate")
        axes.plot(reused + steps, rates, "x", color="0.3", label="the base policy")
    if points := [point for point in curve if point["episodes"] >= smallest_round and point not in base]:
        steps, rates = _series(points, "success_rate")
        low, high = np.transpose([point["ci95"] for point in points])
        axes.fill_between(reused + steps, low, high, color="C0", alpha=0.15, linewidth=0)
        axes.vlines(reused + steps, low, high, color="C0", alpha=0.4)
        axes.plot(reused + steps, rates, ".-", color="C0", label="training rounds, with exploration")
    steps, rates = _series(curve, "pool_success_rate")
    if len(steps):
        axes.plot(reused + steps, rates, ".:", color="C2", label="under the pool's prompts")
    if evaluations:
        rates = np.array([scored["success_rate"] for scored in evaluations])
        margins = np.abs(np.transpose([scored["ci95"] for scored in evaluations]) - rates)
        ends = [0, reused + finetuned["env_steps"]]
        axes.errorbar(ends, rates, margins, fmt="o", color="C1", capsize=3, label="official start states")
    axes.set(xlabel="environment steps", ylabel="success", ylim=(-0.03, 1.03))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def learner_curves(finetuned: Result) -> Figure | None:
    """Whatever other numbers the learner recorded in each round."""
    curve = finetuned["curve"]
    numeric = (key for point in curve for key, value in point.items() if isinstance(value, int | float))
    if not (keys := [key for key in dict.fromkeys(numeric) if key not in SCORE_KEYS]):
        return None
    figure, panels = _panels(keys, columns=3, height=1.9)
    for key, axes in zip(keys, panels, strict=True):
        steps, values = _series(curve, key)
        axes.plot(finetuned["reused_env_steps"] + steps, values, ".-")
        axes.locator_params(nbins=4)
    figure.supxlabel("environment steps", fontsize="medium")
    return figure


def reward_traces(traces: Sequence[Result], key: str = "logits", label: str = "logit") -> Figure:
    """A panel for each task, of no more traces than it can show."""
    groups: dict[str, dict[bool, list[Result]]] = defaultdict(lambda: {False: [], True: []})
    for trace in traces:
        groups[trace["task"]][bool(trace["success"])].append(trace)
    tasks = list(groups)[:TRACED_TASKS] or ["no episode was held out"]
    figure, panels = _panels([task if len(task) < 90 else f"{task[:88]}…" for task in tasks], 1, height=2.8)
    for task, axes in zip(tasks, panels, strict=True):
        axes.axhline(0, color="0.8", linewidth=1)
        for success, group in groups[task].items():
            for trace in group[:TRACES_PER_OUTCOME]:
                axes.plot(trace["steps"], trace[key], lw=1, alpha=0.7, **OUTCOMES[success])
        axes.set(xlabel="step", ylabel=label)
    handles = [Line2D([], [], **style) for style in OUTCOMES.values()]
    figure.legend(handles=handles, loc="outside upper center", ncols=2, frameon=False)
    return figure


def _series(points: Sequence[Result], key: str) -> np.ndarray:
    """[2, rounds]: the steps and values of the rounds that have `key`."""
    pairs = [(point["env_steps"], point[key]) for point in points if point.get(key) is not None]
    return np.array(pairs, float).reshape(-1, 2).T


def _panels(titles: Sequence[str], columns: int, height: float) -> tuple[Figure, list[Axes]]:
    columns = min(columns, len(titles))
    rows = math.ceil(len(titles) / columns)
    figure = Figure(figsize=(WIDTH, 0.4 + rows * height), layout="constrained")
    for number, title in enumerate(titles, 1):
        figure.add_subplot(rows, columns, number).set_title(title, fontsize="medium", parse_math=False)
    return figure, figure.axes


def drawn(figure: Figure, form: str) -> bytes:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format=form, dpi=120)
    return buffer.getvalue()


def address(figure: Figure | None) -> str | None:
    return data_url("image/svg+xml", drawn(figure, "svg")) if figure else None
