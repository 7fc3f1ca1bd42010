"""Results as text, for standard output."""

from typing import Any

from ctxrl.core.utils.progress import as_text
from ctxrl.reports.tables import score_cells, table


def show_comparison(result: dict[str, Any]) -> str:
    lines = []
    for side in "ab":
        unpaired = result[side]["unpaired"]
        lines.append(
            f"{side.upper()}: {result[side]['path']}" + (f" ({unpaired} unpaired)" if unpaired else "")
        )
    if result["a"]["physics"] != result["b"]["physics"]:
        a, b = (" and ".join(result[side]["physics"]) for side in "ab")
        lines.append(f"A ran on {a}, and B on {b}.")
        lines.append("Their rates are comparable, but one policy can end an episode differently on each.")
    rows = [["task", "A", "B", "pairs", "only A", "only B", "B - A", "95% interval", "p"]]
    for name, compared in (
        result["per_task"] | ({"all": result} if len(result["per_task"]) > 1 else {})
    ).items():
        rates = [score_cells(compared[side])[0] for side in "ab"]
        counts = [str(compared[key]) for key in ("pairs", "only_a", "only_b")]
        difference, low, high = (f"{value:+.1%}" for value in (compared["difference"], *compared["ci95"]))
        rows.append([name, *rates, *counts, difference, f"{low} to {high}", f"{compared['p_value']:.2g}"])
    return "\n".join(map(as_text, lines + table(rows)))


def show_checks(result: dict[str, Any]) -> str:
    rows = [["ok" if entry["ok"] else "FAULT", entry["check"], entry["detail"]] for entry in result["checks"]]
    return "\n".join(map(as_text, table(rows)))


def show_tasks(result: dict[str, Any]) -> str:
    if "bddl" in result:
        return "\n".join(map(as_text, result["bddl"].expandtabs().splitlines()))
    return "\n".join(f"{task['task']}\t{task['alias']}\t{task['instruction']}" for task in result["tasks"])


def show_store(result: dict[str, Any]) -> str:
    rows = [[key, str(value)] for key, value in result.items() if key != "tasks"]
    return "\n".join(map(as_text, table(rows + [["task", name] for name in result["tasks"]])))


def show_arm_state(result: dict[str, Any]) -> str:
    return "\n".join(table([[axis, f"{value:+.3f}"] for axis, value in result["state"].items()]))
