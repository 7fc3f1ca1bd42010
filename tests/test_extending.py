"""The code tour's new reward and new learner, each added to a copy of the source as the tour says."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_a_reward_and_a_learner_each_take_one_file_and_one_line():
    shutil.copytree(ROOT / "ctxrl", "ctxrl", ignore=shutil.ignore_patterns("__pycache__"))
    tour, registry = (ROOT / "docs/code.md").read_text(), Path("ctxrl/core/methods/registry.py")
    for path, source in re.findall(r"```python\n# (ctxrl/\S+)\n(.*?)```", tour, re.DOTALL):
        Path(path).write_text(source)
    for table, line in re.findall(r'line to `([A-Z]+)`.*?`(".*?\),)`', tour):
        registry.write_text(registry.read_text().replace(f"{table} = {{", f"{table} = {{{line}"))

    def run(*words):
        command = [sys.executable, "-m", "ctxrl", *map(str, words), "--json"]
        environment = os.environ | {"PYTHONPATH": f"{Path.cwd()}:{os.environ['PYTHONPATH']}"}
        return json.loads(subprocess.check_output(command, env=environment))

    toy = ("--task", "toy/plain", "--policy", "toy:0.3", "--steps", 500)
    tuned = run(
        "finetune", *toy, "--algo", "bold-residual", "--reward", "gentle", "--updates-per-decision", 0.1
    )
    assert tuned["learner"] == "bold-residual" and tuned["curve"][-1]["reward"] > -0.9
    assert run("eval", tuned["path"], "--episodes", 2)["episodes"] == 2
