import json
from pathlib import Path

import forked
from commands import MICROWAVE

from ctxrl.pipeline import demo


def shorten():
    """The whole demo takes minutes, so benchmarks/demo.py measures it. This base is shown the task."""
    demo.PRETRAINING = (demo.TARGET,)
    demo.OPTIONS["state"] = {
        "collect": "--episodes 4",
        "pretrain": "--updates 300",
        "eval": "--episodes 2",
        "search-prompts": f"--enough 2 {demo.TIME_LIMIT}",
        "train-disc": "--updates 10",
        "finetune": f"--steps 600 --clone-updates 10 {demo.TIME_LIMIT}",
    }


def test_the_demo_runs_every_stage_and_tells_its_story():
    done = forked.run(["demo", "--out", "demo", "--workers", 1, "--json"], prepare=shorten)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["task"], result["before"]["episodes"], result["after"]["episodes"]) == (MICROWAVE, 2, 2)
    assert done.stderr.count("$ ctxrl ") == 7
    assert Path(result["report"]).read_text().count("data:video/mp4") == 2
