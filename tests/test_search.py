from pathlib import Path

import numpy as np
from commands import assert_same_episodes, ctxrl, ctxrl_json, read_episodes, refusal

from ctxrl.backends.tasks import resolve_tasks
from ctxrl.backends.vlms.offline import OfflineProposer
from ctxrl.backends.vlms.rewording import clauses, variations
from ctxrl.core.errors import UsageError
from ctxrl.core.protocols import Trial
from ctxrl.pipeline.commands import SearchPromptsOptions

SEARCH = ("search-prompts", "--task", "toy/plain", "--policy", "toy:5")


def test_the_search_finds_a_wording_and_accounts_for_every_rollout():
    result = ctxrl_json(*SEARCH)
    episodes = read_episodes(result["path"])
    assert episodes[0]["prompt"] == "close the box" and episodes[0]["outcome"] == "failure"
    assert result["pool"] and all("lid" in trial["prompt"] and trial["successes"] for trial in result["pool"])
    assert sum(trial["episodes"] for trial in result["tried"]) == len(episodes)
    assert result["env_steps"] == sum(episode["num_samples"] for episode in episodes)
    assert result["successes"] >= 20 and all(episode["official_start"] == -1 for episode in episodes)


def test_a_proposal_that_the_policy_cannot_take_gets_no_rollout(monkeypatch, caplog):
    def check_prompt(policy, prompt):
        if "shut" in prompt:
            raise UsageError("too many tokens")

    monkeypatch.setattr("ctxrl_toy.ToyPolicy.check_prompt", check_prompt, raising=False)
    result = SearchPromptsOptions(task=["toy/plain"], policy="toy:5", rounds=3, workers=1).run()
    sent = {episode["prompt"] for episode in read_episodes(result["path"])}
    assert "too many tokens" in caplog.text and len(sent) > 1 and not any("shut" in prompt for prompt in sent)


def test_the_best_prompt_has_held_its_lead_over_twelve_episodes():
    prompts = [f"{verb} the lid" for verb in ("shut", "push", "close", "press", "tap")]
    Path("mine.txt").write_text("\n".join(prompts))
    search = (*SEARCH, "--prompts", "mine.txt")
    assert ctxrl_json(*search, "--enough", 20)["pool"][0]["episodes"] < 12
    assert ctxrl_json(*search)["pool"][0]["episodes"] == 12


def test_a_larger_budget_carries_on_where_the_search_stopped():
    search = (*SEARCH, "--enough", 1000)
    ctxrl_json(*search, "--rounds", 1, "--out", "grown")
    ctxrl_json(*search, "--rounds", 3, "--out", "grown", "--workers", 1)
    assert_same_episodes(read_episodes("grown"), read_episodes(ctxrl_json(*search, "--rounds", 3)["path"]))


def test_finding_nothing_is_not_a_fault():
    done = ctxrl(
        "search-prompts",
        "--task",
        "libero_spatial/0",
        "--policy",
        "random",
        "--rounds",
        1,
        "--rollouts",
        1,
        "--candidates",
        1,
        "--json",
    )
    assert done.returncode == 0 and '"pool": []' in done.stdout and "no prompt succeeded" in done.stderr


def test_a_search_with_nothing_left_to_try_does_not_ask_for_more_rounds():
    Path("mine.txt").write_text("wave")
    assert "no new prompt is left" in ctxrl(*SEARCH, "--prompts", "mine.txt").stderr


def test_edits_split_clauses_swap_verbs_and_swap_nouns():
    assert clauses("put the red and white mug down and then close it") == [
        "put the red and white mug down",
        "close it",
    ]
    edits = set(variations("open the top drawer of the desk", ["lamp"]))
    assert {"open the top drawer", "pull the top drawer of the desk out"} <= edits
    assert not any("lamp" in edit for edit in edits)
    assert "put the cup on the lamp" in variations("put the cup on the desk", ["lamp"])


def test_proposals_are_new_and_follow_the_results():
    (task,) = resolve_tasks(["toy/plain"])
    proposer = OfflineProposer(["slide the red tray in", "lift the cup"])

    def proposals(tray_successes):
        history = [
            Trial(task.name, "close the box", 0, 4),
            Trial(task.name, "slide the red tray in", tray_successes, 4),
        ]
        proposed = proposer.propose(task, history, 5)
        assert len({*proposed, *(trial.prompt for trial in history)}) == 7
        return sum("tray" in prompt or "slide" in prompt for prompt in proposed)

    assert proposals(tray_successes=4) >= 4 > 1 >= proposals(tray_successes=0)


def test_training_instructions_are_proposed_only_if_given():
    (task,) = resolve_tasks(["toy/plain"])
    assert OfflineProposer(["shut the wicker box"]).propose(task, [], 1) == ["shut the wicker box"]
    assert not any("wicker" in prompt for prompt in OfflineProposer([]).propose(task, [], 50))


def test_the_papers_preset_gives_every_prompt_the_same_ten_starts():
    result = ctxrl_json(*SEARCH, "--preset", "paper", "--rounds", 2)
    assert [trial["episodes"] for trial in result["tried"]] == [10] * 11
    starts = np.array([episode["init_state"] for episode in read_episodes(result["path"])]).reshape(11, 10, 2)
    assert (starts == starts[0]).all() and len(np.unique(starts[0], axis=0)) == 10
    stopped = ctxrl_json(*SEARCH, "--preset", "paper", "--min-pool", 2)
    assert stopped["episodes"] == 60 and len(stopped["pool"]) >= 2


def test_halving_spends_most_on_what_works_and_a_users_list_is_all_that_is_tried():
    prompts = ["wave", "close the box", "point", "nod", "shut  the lid\u00a0", "", "# a note", "wave"]
    Path("mine.txt").write_bytes("\r\n".join(prompts).encode("utf-8-sig"))
    tried = {
        trial["prompt"]: trial["episodes"] for trial in ctxrl_json(*SEARCH, "--prompts", "mine.txt")["tried"]
    }
    assert list(tried) == ["close the box", "wave", "point", "nod", "shut the lid"]
    assert tried["shut the lid"] >= 20 > 2 * max(tried["wave"], tried["point"], tried["nod"])
    Path("mine.txt").write_text("[toy/plane]\nwave")
    assert "the nearest is 'toy/plain'" in refusal(*SEARCH, "--prompts", "mine.txt")


def test_a_longer_search_never_overwrites_an_edited_pool():
    search = (*SEARCH, "--enough", 1000, "--out", "run", "--rounds")
    ctxrl_json(*search, 1)
    short = Path("run/pool.txt").read_text()
    ctxrl_json(*search, 2)
    assert Path("run/pool.txt").read_text() != short
    Path("run/pool.txt").write_text("my own")
    ctxrl_json(*search, 3)
    assert Path("run/pool.txt").read_text() == "my own" and "lid" in Path("run/pool.new.txt").read_text()
