import base64
import re
import shutil
from pathlib import Path

import imageio_ffmpeg
import pytest
from stores import make_artifact, random_episode

from ctxrl.core.errors import UsageError
from ctxrl.core.evaluation import score
from ctxrl.core.files import write_json
from ctxrl.pipeline.commands import ReportOptions

MARKUP = "<script>alert(1)</script> $\\oops{$"


def page_of(artifact, **options):
    digest = artifact.digest()
    page = Path(ReportOptions(artifact=str(artifact.path), **options).run()["path"]).read_text()
    assert artifact.digest() == digest
    assert "<script" not in page and all(
        source.startswith("data:") for source in re.findall('src="(.*?)"', page)
    )
    return page


def embedded(page, media_type):
    return [base64.b64decode(content) for content in re.findall(f'data:{media_type}.*?base64,(.*?)"', page)]


def words(page):
    return " ".join(re.sub("<.*?>", " ", page).split())


def test_a_store_shows_each_tasks_rate_and_a_video_of_each_outcome():
    episodes = [random_episode(index, "success", 12, stride=5, frames=True) for index in range(3)]
    episodes += [random_episode(3, "failure", 20), random_episode(4, "error", 0)]  # Rendered from its states.
    page = page_of(make_artifact("store", [*episodes, random_episode(0, task="toy/away", frames=True)]))
    assert "toy/plain 75% 3/4 30% to 95%" in words(page) and "All 80% 4/5" in words(page)
    assert "neither success nor failure: 1" in page
    lengths = []
    for video in embedded(page, "video"):
        Path("clip.mp4").write_bytes(video)
        lengths.append(imageio_ffmpeg.count_frames_and_secs("clip.mp4")[0])
    assert lengths == [2, 3, 5]


def test_a_finetuned_policy_shows_its_curves_and_what_it_started_from():
    trial = {"task": MARKUP, "prompt": MARKUP, "successes": 1, "episodes": 2, "summary": "It shut <b>it</b>."}
    search = make_artifact("search", results={"tried": [trial]})
    discriminator = make_artifact("disc", kind="discriminator", results={"heldout_auc": 0.91234})
    assert "heldout_auc 0.9123" in words(page_of(discriminator))  # From before traces were kept.
    trace = {"task": MARKUP, "episode": 0, "success": True, "steps": [0, 1], "logits": [0.1, 2.0]}
    write_json(discriminator.path / "heldout.json", [trace])
    curve = [
        score([random_episode(0).summary]),
        score([]) | {"env_steps": 12, "novel_loss": 0.5, "note": "text"},
    ]
    results = {"curve": curve, "env_steps": 12, "reused_env_steps": 0}
    parents = {"store": [search], "discriminator": [discriminator]}
    policy = make_artifact("policy", command="finetune", kind="policy", results=results, parents=parents)

    page = page_of(policy)
    _, statistics, traces = embedded(page, "image")
    assert b"novel_loss" in statistics and b"oops" in traces
    assert "It shut &lt;b&gt;it&lt;/b&gt;. 50% 1/2 9% to 91%" in words(page)
    shutil.rmtree(search.path)
    assert "Prompts tried" not in page_of(policy)


def test_an_unfinished_run_without_a_simulator_still_gets_its_page():
    episode = random_episode(0)
    episode.states = episode.states[:, :0]
    artifact = make_artifact("store", [episode])
    artifact.manifest.results = None
    artifact.save()
    page = page_of(artifact)
    assert "unfinished" in page and "Videos are missing" in page and "100% 1/1" in words(page)


def test_a_report_replaces_only_a_report():
    artifact = make_artifact("store")
    assert page_of(artifact, out="page.html") == page_of(artifact, out="page.html")
    Path("mine.html").write_text("<p>Notes</p>")
    with pytest.raises(UsageError, match="not a ctxrl report"):
        page_of(artifact, out="mine.html")
