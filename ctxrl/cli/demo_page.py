"""The demo's page: one HTML file with the curve, the prompts and the videos inside it."""

import base64
import io
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import imageio_ffmpeg
import jinja2
import numpy as np
from matplotlib.figure import Figure

from ctxrl.backends.envs import resolve_tasks
from ctxrl.backends.workers.local import LocalWorkers
from ctxrl.cli.output import score_cells
from ctxrl.core.errors import CtxrlError
from ctxrl.core.files import write_text
from ctxrl.core.jobs import Film, run_films
from ctxrl.datasets.store import Store

log = logging.getLogger(__name__)

Result = dict[str, Any]

STEPS_PER_FRAME = 4
SMALLEST_PLOTTED_ROUND = 5
FRAMES_PER_SECOND = 10  # Twice real time.


def write_page(path: Path, before: Result, search: Result, finetuned: Result, after: Result) -> Path:
    try:
        videos, no_videos = _videos([before, after]), ""
    except CtxrlError as error:
        log.warning("the page has no videos: %s", error)
        videos, no_videos = [], str(error)
    templates = jinja2.Environment(loader=jinja2.PackageLoader("ctxrl.cli"), autoescape=True)
    ((task, scored),) = after["per_task"].items()
    html = templates.get_template("demo.html").render(
        task=task,
        instruction=scored["prompt"],
        scores={"Before": score_cells(before), "After": score_cells(after)},
        search=search,
        finetuned=finetuned,
        curve=_data_url("image/svg+xml", _curve(before, finetuned, after)),
        videos=videos,
        no_videos=no_videos,
    )
    write_text(path, html)
    return path


def _curve(before: Result, finetuned: Result, after: Result) -> bytes:
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    searched = finetuned["reused_env_steps"]
    # The budget's last rounds may be an episode or two, which would say nothing.
    points = [point for point in finetuned["curve"] if point["episodes"] >= SMALLEST_PLOTTED_ROUND]
    steps = [searched + point["env_steps"] for point in points]
    axes.axvspan(0, searched, color="0.93", label="prompt search")
    axes.fill_between(steps, *np.transpose([point["ci95"] for point in points]), alpha=0.15, linewidth=0)
    axes.plot(
        steps, [point["success_rate"] for point in points], ".-", label="training rounds, with exploration"
    )
    rates = np.array([before["success_rate"], after["success_rate"]])
    margins = np.abs(np.transpose([before["ci95"], after["ci95"]]) - rates)
    axes.errorbar(
        [0, searched + finetuned["env_steps"]],
        rates,
        margins,
        fmt="o",
        color="C1",
        capsize=3,
        label="official start states",
    )
    axes.set(
        xlabel="environment steps, search included", ylabel="success, original prompt", ylim=(-0.03, 1.03)
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", framealpha=1)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg")
    return buffer.getvalue()


def _videos(evaluations: Sequence[Result]) -> list[dict[str, Any]]:
    """The first episode of each evaluation, whatever its outcome."""
    films = []
    for evaluation in evaluations:
        store, (task,) = Store(Path(evaluation["path"])), resolve_tasks(evaluation["per_task"])
        episode = store.read(store.summaries()[0])
        films.append(Film(task, episode.summary, episode.states[::-STEPS_PER_FRAME][::-1]))
    with LocalWorkers(1) as pool:  # A second renderer would double the demo's peak memory.
        clips = run_films(films, pool)
    return [
        {"source": _data_url("video/mp4", _mp4(clip)), "summary": film.summary}
        for film, clip in zip(films, clips, strict=True)
    ]


def _mp4(frames: np.ndarray) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "clip.mp4")
        writer = imageio_ffmpeg.write_frames(str(path), frames.shape[2:0:-1], fps=FRAMES_PER_SECOND)
        writer.send(None)
        writer.send(frames.tobytes())
        writer.close()
        return path.read_bytes()


def _data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
