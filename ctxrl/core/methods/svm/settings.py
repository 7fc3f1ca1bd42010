from typing import Literal, Self

from pydantic import model_validator

from ctxrl.core.settings import Count, Depth, Settings, SmallCount, Width, setting


class RewardNetworkSettings(Settings):
    section = "The reward's network (--reward svm, gail, sors or rnd)"

    disc_width: Width = setting(128, "Width of the discriminator.")
    disc_depth: Depth = setting(2, "Hidden layers of the discriminator.")
    disc_rate: float = setting(1e-3, "Learning rate of the discriminator.", gt=0)
    reward_updates: SmallCount = setting(4, "Gradient steps of a learned reward for each episode of RL.")


class DiscriminatorSettings(RewardNetworkSettings):
    section = "The discriminator (--reward svm, gail or sors)"

    disc_noise: float = setting(0.3, "Noise on the discriminator's inputs in training.", ge=0)
    timestep: bool = setting(False, "Let the discriminator see the time.")
    balance: bool = setting(True, "Give each task's successes and failures equal shares of a batch.")


class ClippedBonusSettings(DiscriminatorSettings):
    section = "The discriminator's bonus (--reward svm or gail)"

    svm_weight: float = setting(0.3, "λ, the weight of the discriminator's bonus.", gt=0)
    svm_clip: float = setting(3.0, "β, the bound on that bonus before weighting.", gt=0)

    @model_validator(mode="after")
    def _finishing_beats_stalling(self) -> Self:
        if self.svm_weight * self.svm_clip > 1:
            raise ValueError(
                "svm-weight × svm-clip must be at most 1, or stalling would pay more than finishing"
            )
        return self


class SvmSettings(ClippedBonusSettings):
    section = "SVM (--reward svm)"

    svm_form: Literal["logit", "log", "softplus", "odds", "probability"] = setting(
        "logit", "The bonus: log(f/(1−f)), log f, −log(1−f), f/(1−f) or f."
    )


class HeldoutSettings(SvmSettings):
    updates: Count = setting(400, "Gradient steps.")
    holdout: float = setting(0.25, "Share of episodes kept out of training, for the score.", gt=0, lt=1)


class BestOfNSettings(Settings):
    section = "Best of N (--algo best-of-n)"

    best_of: int = setting(16, "N, the chunks that best-of-n chooses among.", ge=2, le=256)
