"""From a template to one file of HTML, with every picture and video inside it."""

import base64
import json
from typing import Any

import jinja2

from ctxrl.core.evaluation import wilson_interval
from ctxrl.reports.tables import score_cells


def render(template: str, **values: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("ctxrl.reports"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters |= {"score_cells": score_cells, "trial_cells": _trial_cells, "value": _value}
    return templates.get_template(template).render(values)


def data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _trial_cells(trial: dict[str, Any]) -> list[str]:
    successes, episodes = trial["successes"], trial["episodes"]
    rate = successes / episodes if episodes else None
    return score_cells(trial | {"success_rate": rate, "ci95": wilson_interval(successes, episodes)})


def _value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    if type(value) is int:
        return f"{value:,}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
