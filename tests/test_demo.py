from pathlib import Path

from commands import MICROWAVE, ctxrl_json

from ctxrl.pipeline import demo
from ctxrl.pipeline.commands import DemoOptions

SHORT = {
    "collect": "--episodes 4",
    "pretrain": "--updates 300 --clone-batch 64",
    "eval": "--episodes 1",
    "search-prompts": f"--enough 2 {demo.TIME_LIMIT}",
    "train-disc": "--updates 10",
    "finetune": f"--steps 300 --clone-updates 10 --updates-per-decision 0.1 {demo.TIME_LIMIT}",
}


def test_the_demo_runs_every_stage_and_tells_its_story(monkeypatch):
    """The whole demo takes minutes, so benchmarks/demo.py measures it. This base is shown the task."""
    monkeypatch.setattr(demo, "PRETRAINING", (MICROWAVE,))
    monkeypatch.setitem(demo.OPTIONS, "state", SHORT)
    monkeypatch.setattr(demo, "_run_command", lambda options, *words: ctxrl_json(*words))
    result = DemoOptions(out=Path("demo")).run()
    assert (result["task"], result["before"]["episodes"], result["after"]["episodes"]) == (MICROWAVE, 1, 1)
    assert Path(result["policy"], "curve.jsonl").exists()
    assert Path(result["report"]).read_text().count("data:video/mp4") == 2
