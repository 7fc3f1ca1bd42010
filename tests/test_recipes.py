from pathlib import Path

import pytest
from commands import ctxrl_json

from ctxrl.backends.tasks import resolve_tasks
from ctxrl.pipeline.commands import (
    CollectOptions,
    EvaluateOptions,
    FinetuneOptions,
    PretrainOptions,
    SearchPromptsOptions,
)
from ctxrl.pipeline.parsing import parse

FOLDER = Path(__file__).parents[1] / "recipes"
RECIPES = sorted(FOLDER.glob("pde/*.toml"))


def test_the_recipes_cover_the_microwave_and_all_of_libero_pro():
    specs = [parse(EvaluateOptions, {}, recipe, "eval").task[0] for recipe in RECIPES]
    assert len(resolve_tasks(specs)) == 1 + 120


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.stem)
def test_a_recipe_is_pde_as_published(recipe):
    search = parse(SearchPromptsOptions, {}, recipe, "search-prompts")
    training = parse(FinetuneOptions, {}, recipe, "finetune")
    assert (search.preset, search.rounds, search.candidates) == ("paper", 10, 5)
    assert (training.algo, training.reward, training.guard, training.backprop) == (
        "ppo",
        "outcome",
        "none",
        "mixed",
    )
    assert (training.alpha_min, training.ema_weight, training.consolidation, training.epochs) == (
        0.05,
        0.3,
        0.5,
        4,
    )
    assert parse(EvaluateOptions, {}, recipe, "eval").episodes == 240


@pytest.mark.parametrize("name", ["libero_kitchen", "pi0_dsrl", "robomimic"])
def test_an_svm_recipe_trains(name, toy_base):
    recipe = FOLDER / "svm" / f"{name}.toml"
    parse(CollectOptions, {}, recipe, "collect")
    parse(PretrainOptions, {"stores": "any"}, recipe, "pretrain")
    start = toy_base.parent / "store" if name == "robomimic" else toy_base
    quick = ("--steps", 300, "--updates-per-decision", 0.02)
    result = ctxrl_json("finetune", start, "--config", recipe, *quick)
    assert result["discriminator_updates"] and result["curve"][0]["sac_updates"]
