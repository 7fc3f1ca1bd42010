"""The methods' settings. They stand apart from the methods so that `--help` need not import torch."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Count = Annotated[int, Field(ge=1, le=1_000_000)]
SmallCount = Annotated[int, Field(ge=1, le=1000)]


def setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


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


class PpoSettings(Settings):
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
    noise_level: float = setting(0.5, "a, the scale of the flow-SDE's noise.", gt=0, le=10)
    temperature: float = setting(1.0, "Multiplies the noise level during PPO.", gt=0, le=10)
    entropy_bonus: float = setting(0.0, "Weight of PPO's entropy term.", ge=0)
    epochs: SmallCount = setting(4, "PPO's passes over each round.")
    ppo_batch: Count = setting(64, "Decisions in each PPO update.")
    micro_batch: Count | None = setting(None, "Decisions in memory at once. By default, the policy says.")
    ppo_rate: float | None = setting(
        None, "Learning rate. By default, a tenth of the policy's cloning rate.", gt=0
    )
    value_rate: float = setting(1e-3, "Learning rate of the value head.", gt=0)
    ppo_discount: float = setting(0.99, "PPO's discount per decision.", gt=0, lt=1)
    gae_lambda: float = setting(0.95, "λ of generalised advantage estimation.", ge=0, le=1)


class DiscriminatorSettings(Settings):
    updates: Count = setting(400, "Gradient steps.")
    holdout: float = setting(0.25, "Share of episodes kept out of training, for the score.", gt=0, lt=1)


class LearningSettings(Settings):
    algo: Literal["auto", "residual", "ppo"] = setting(
        "auto",
        "auto clones earlier successes, then runs residual SAC. residual skips the cloning. ppo is PDE.",
    )
    reward: Literal["svm", "outcome"] = setting("svm", "svm adds the discriminator's bonus to the outcome.")
    steps: int = setting(20_000, "Environment steps. Episodes under way are finished.", ge=0, le=10**9)
    iterations: Count | None = setting(None, "Stop after this many rounds of updates, even with steps left.")
    round_episodes: int = setting(10, "Episodes between updates.", ge=1, le=10_000)
    clone_updates: Count = setting(800, "Gradient steps of cloning.")
    updates_per_decision: float = setting(2.0, "SAC updates for each decision made.", gt=0, le=100)
    residual_scale: float = setting(
        0.5, "Largest residual, in standard deviations of the actions.", gt=0, le=10
    )
    discount: float = setting(0.95, "SAC's discount per decision.", gt=0, lt=1)
    svm_weight: float = setting(0.3, "λ, the weight of the discriminator's logit.", gt=0)
    svm_clip: float = setting(3.0, "β, the bound on the discriminator's logit.", gt=0)

    @model_validator(mode="after")
    def _finishing_beats_stalling(self) -> Self:
        if self.reward == "svm" and self.svm_weight * self.svm_clip > 1:
            raise ValueError(
                "svm-weight × svm-clip must be at most 1, or stalling would pay more than finishing"
            )
        return self


class FinetuneSettings(PpoSettings, LearningSettings):
    """Both, with the general ones first in --help."""


class VlmSettings(Settings):
    vlm_images: SmallCount = setting(16, "Most images in one request. Frames beyond that are tiled.")
    vlm_timeout: float = setting(120, "Seconds to wait for a server's reply.", gt=0, le=3600)
    vlm_tokens: Count | None = setting(
        None, "Most tokens in a reply, thinking included: by default 4096, or 256 for hf."
    )
