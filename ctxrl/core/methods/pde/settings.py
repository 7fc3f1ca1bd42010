from typing import Literal

from ctxrl.core.settings import Count, Settings, SmallCount, setting


class SearchSettings(Settings):
    preset: Literal["halving", "paper"] = setting(
        "halving", "halving spends rollouts on promising prompts and stops early; paper gives each the same."
    )
    rounds: SmallCount = setting(10, "Most rounds of proposals.")
    candidates: SmallCount = setting(5, "New prompts in each round.")
    rollouts: SmallCount | None = setting(
        None, "Episodes for each new prompt: by default 2, or 10 with paper."
    )
    enough: Count | None = setting(None, "Stop at this many successes: by default 20, or never with paper.")
    min_pool: SmallCount | None = setting(None, "Stop instead once this many prompts have succeeded.")
    time_limit: Count | None = setting(None, "End episodes at this step, if the task allows more.")


class CurriculumSettings(Settings):
    section = "PDE's prompt curriculum (--algo ppo)"

    explore_with: Literal["curriculum", "best", "original"] = setting(
        "curriculum",
        "PPO's prompts: PDE's mixture, the pool's best alone, or the original alone (plain PPO).",
    )
    backprop: Literal["mixed", "pool", "original"] = setting("mixed", "The prompt in PPO's ratio.")
    guard: Literal["none", "bridge"] = setting(
        "none", "none is PDE as published; bridge also fits pool successes under the original prompt."
    )
    bridge_weight: float = setting(0.05, "Weight of the bridge's log-likelihood.", gt=0)
    pool_size: SmallCount = setting(5, "PPO samples from this many of the pool's best prompts.")
    consolidation: float = setting(
        0.5, "c, the success rate at which only the original prompt is used.", gt=0, le=1
    )
    alpha_min: float = setting(0.05, "Least share of episodes under the original prompt.", ge=0, le=1)
    ema_weight: float = setting(0.3, "Weight of the newest round in the running success rate.", gt=0, le=1)
