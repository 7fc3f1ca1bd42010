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
    rounds: SmallCount = setting(10, "Most rounds of proposals.")
    candidates: SmallCount = setting(5, "New prompts in each round.")
    rollouts: SmallCount = setting(4, "Episodes for each new prompt.")
    enough: Count = setting(24, "Stop once a task has this many successes.")


class DiscriminatorSettings(Settings):
    updates: Count = setting(400, "Gradient steps.")
    holdout: float = setting(0.25, "Share of episodes kept out of training, for the score.", gt=0, lt=1)


class FinetuneSettings(Settings):
    algo: Literal["auto", "residual"] = setting(
        "auto", "auto clones earlier successes, then runs residual SAC; residual skips the cloning."
    )
    reward: Literal["svm", "outcome"] = setting("svm", "svm adds the discriminator's bonus to the outcome.")
    steps: int = setting(20_000, "Environment steps. Episodes under way are finished.", ge=0, le=10**9)
    round_episodes: SmallCount = setting(10, "Episodes between updates.")
    clone_updates: Count = setting(800, "Gradient steps of cloning.")
    updates_per_decision: float = setting(2.0, "SAC updates for each decision made.", gt=0, le=100)
    residual_scale: float = setting(
        0.5, "Largest residual, in standard deviations of the actions.", gt=0, le=10
    )
    discount: float = setting(0.95, "Discount per decision.", gt=0, lt=1)
    svm_weight: float = setting(0.3, "λ, the weight of the discriminator's logit.", gt=0)
    svm_clip: float = setting(3.0, "β, the bound on the discriminator's logit.", gt=0)

    @model_validator(mode="after")
    def _finishing_beats_stalling(self) -> Self:
        if self.reward == "svm" and self.svm_weight * self.svm_clip > 1:
            raise ValueError(
                "svm-weight × svm-clip must be at most 1, or stalling would pay more than finishing"
            )
        return self
