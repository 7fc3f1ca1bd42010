from commands import assert_same_episodes, ctxrl, ctxrl_json, read_episodes

from ctxrl.backends.envs import resolve_tasks
from ctxrl.backends.vlms.offline import OfflineProposer
from ctxrl.backends.vlms.rewording import clauses, variations
from ctxrl.core.protocols import Trial

SEARCH = ("search-prompts", "--task", "toy/plain", "--policy", "toy:5")


def test_the_search_finds_a_wording_and_accounts_for_every_rollout():
    result = ctxrl_json(*SEARCH)
    episodes = read_episodes(result["path"])
    assert episodes[0]["prompt"] == "close the box" and episodes[0]["outcome"] == "failure"
    assert result["pool"] and all("lid" in trial["prompt"] and trial["successes"] for trial in result["pool"])
    assert sum(trial["episodes"] for trial in result["tried"]) == len(episodes)
    assert result["env_steps"] == sum(episode["num_samples"] for episode in episodes)
    assert result["successes"] >= 24 and all(episode["official_start"] == -1 for episode in episodes)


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
