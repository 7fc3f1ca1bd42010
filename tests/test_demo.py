from pathlib import Path

from commands import MICROWAVE, ctxrl_json


def test_the_demo_takes_the_microwave_from_failure_to_success():
    result = ctxrl_json("demo", "--out", "demo", timeout=1800)
    assert (result["task"], result["before"]["episodes"], result["after"]["episodes"]) == (MICROWAVE, 50, 50)
    # Looser than the measured figures, because training rounds differently on each kind of CPU.
    assert result["before"]["success_rate"] <= 0.3 and result["after"]["success_rate"] >= 0.8
    page = Path(result["report"]).read_text()
    assert page.count("data:video/mp4") == 2 and "under other words" in page
