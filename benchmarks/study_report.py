"""From the study's raw results to its tables and its plot."""

import json
import re
import statistics

import numpy as np
from common import ROOT
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from study_runs import ABLATED, ABLATIONS, COLD, GOAL, TESTS, WARM, methods_of

from ctxrl.core.evaluation import wilson_interval

PAGE, PLOT = ROOT / "docs/study.md", ROOT / "docs/study.png"
WINDOW = 20  # Episodes, in the plot's running mean.
COLOURS = ("black", "C0", "C9", "C2", "C3", "C1")


def load():
    return json.loads((ROOT / "benchmarks/results/study.json").read_text())["results"]


def runs_of(results, targets, method):
    tasks = [target.task for target in targets]
    return [run for run in results["runs"] if run["task"] in tasks and run["method"] == method]


def steps(run, budget):
    return run["search_steps"] + run["training_steps"] if run["reached"] else budget


def rate(successes, episodes):
    low, high = wilson_interval(successes, episodes)
    return f"{successes / episodes:.0%} ({100 * low:.0f} to {100 * high:.0f})"


def final(runs):
    return rate(sum(run["successes"] for run in runs), TESTS * len(runs))


def markdown(rows):
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def heading(results, target):
    before = results["before"][target.task]
    return f"{target.title} (`{target.task}`), from {before['successes'] / before['episodes']:.0%}"


def comparison(results, targets):
    rows = [["Task", "Method", "Thousands of steps to 80%", "Mean", "Seconds", "Final success"]]
    for group in (*([target] for target in targets), targets):
        label, budget = heading(results, group[0]) if len(group) == 1 else "**All three**", group[0].budget
        for name, method in methods_of(group[0]).items():
            runs = runs_of(results, group, name)
            each = [
                f"{steps(run, budget) / 1000:.1f}" if run["reached"] else f"{budget // 1000}+" for run in runs
            ]
            reached = f"{sum(run['reached'] for run in runs)} of {len(runs)} got there"
            seconds = statistics.median(run["search_seconds"] + run["training_seconds"] for run in runs)
            mean = statistics.mean(steps(run, budget) for run in runs) / 1000
            cells = [
                ", ".join(each) if len(group) == 1 else reached,
                f"{mean:.1f}",
                f"{seconds:.0f}",
                final(runs),
            ]
            rows.append([label, method.title, *cells])
            label = ""
    return markdown(rows)


def ablation(results):
    rows = [["", *(heading(results, target) for target in ABLATED)]]
    for name, method in ABLATIONS.items():
        found = (runs_of(results, [target], name) for target in ABLATED)
        rows.append([method.title, *(final(runs) if runs else "" for runs in found)])
    return markdown(rows)


def tables(results):
    return {
        "cold": comparison(results, COLD),
        "warm": comparison(results, WARM),
        "ablation": ablation(results),
    }


def curve(run, grid):
    """The running success of training episodes under the original prompt. Before the first, it is 0."""
    played = re.findall(r"(\d+)([+-])(p?)", run["episodes"])
    ends = run["search_steps"] + np.cumsum([int(length) for length, _, _ in played])
    own = np.array([not pooled for _, _, pooled in played], bool)
    won = np.array([sign == "+" for _, sign, _ in played])[own]
    counts = np.searchsorted(ends[own], grid, "right")
    return [won[max(0, count - WINDOW) : count].mean() if count else 0 for count in counts]


def plot(results):
    figure = Figure(figsize=(11, 6.4), layout="constrained")
    for row, targets in zip(figure.subplots(2, 3, sharex=True, sharey=True), (COLD, WARM), strict=True):
        for axes, target in zip(row, targets, strict=True):
            grid = np.linspace(1500, target.budget, 80)
            for number, (name, method) in enumerate(methods_of(target).items()):
                runs, colour = runs_of(results, [target], name), COLOURS[number]
                if any(run["episodes"] for run in runs):
                    axes.plot(grid / 1000, np.mean([curve(run, grid) for run in runs], axis=0), color=colour)
                successes, tests = sum(run["successes"] for run in runs), TESTS * len(runs)
                margins = np.abs(np.array(wilson_interval(successes, tests)) - successes / tests)[:, None]
                where, label = target.budget / 1000 + 1 + 0.6 * number, method.title.strip("`")
                axes.errorbar(where, successes / tests, margins, fmt="o", ms=4, color=colour, label=label)
            axes.axhline(GOAL, color="0.8", lw=1, zorder=0)
            axes.set(title=target.title, ylim=(-0.03, 1.03), xticks=range(0, 21, 5))
            axes.yaxis.set_major_formatter(PercentFormatter(1))
            axes.spines[["top", "right"]].set_visible(False)
        row[0].set_ylabel(f"success, {'cold' if targets is COLD else 'warm'}")
        row[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    figure.supxlabel("thousands of environment steps, the search's included", fontsize="medium")
    figure.savefig(PLOT, dpi=100)


def with_tables(page, results):
    for name, table in tables(results).items():
        start, end = f"<!-- {name} -->", "<!-- end -->"
        page = re.sub(f"{start}.*?{end}", f"{start}\n\n{table}\n\n{end}", page, flags=re.DOTALL)
    return page


def write_docs():
    results = load()
    PAGE.write_text(with_tables(PAGE.read_text(), results))
    plot(results)
