"""The manual's commands: all must parse, and those that need no model, server or data of the user's run."""

import importlib
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from commands import ctxrl_json

from ctxrl.cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)


def invocations(block):
    for line in block.replace("\\\n", " ").splitlines():
        for found in re.finditer(r"\bctxrl ((?:'[^']*'|[^|#>&])*)", line):
            if "[@]" not in found[1]:  # The arm's script has its own test.
                yield shlex.split(found[1])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_parse_and_its_links_lead_somewhere(page):
    for words in (words for block in blocks(page) for words in invocations(block)):
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context("ctxrl", words)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def run_block(page, containing, without="\0"):
    (block,) = (block for block in blocks(ROOT / page) if containing in block)
    block = "\n".join(line for line in block.splitlines() if without not in line)
    script = f'ctxrl() {{ {shlex.quote(sys.executable)} -m ctxrl "$@"; }}\n{block}'
    done = subprocess.run(["bash", "-eo", "pipefail", "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_report_runs_as_written(toy_base):
    Path("base").symlink_to(toy_base)
    ctxrl_json("finetune", "base", "--steps", 1, "--no-reclone", "--out", "tuned")
    assert "tuned/report.html" in run_block("docs/reports.md", "ctxrl report")


def test_the_data_pages_commands_run_as_written(demonstrations):
    ctxrl_json("store", "export", demonstrations, "--out", "datasets/libero_goal/one.hdf5")
    run_block("docs/data.md", "store import", without="pretrain")  # That line takes minutes.
    assert Path("demos.hdf5").is_file() and Path("demos-lerobot/meta/info.json").is_file()


def test_a_policy_file_goes_through_every_stage_on_an_edited_task():
    for step in ("--bddl", "cat > pusher.py"):
        run_block("docs/own.md", step)
    assert json.loads(run_block("docs/own.md", "search-prompts"))["successes"] > 0


def test_the_studys_tables_are_what_its_raw_results_give(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    report = importlib.import_module("study_report")
    page = report.PAGE.read_text()
    assert all(table in page for table in report.tables(report.load()).values())
