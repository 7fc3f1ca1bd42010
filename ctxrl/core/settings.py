"""The methods' settings. They stand apart from the methods so that `--help` need not import torch."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Count = Annotated[int, Field(ge=1, le=1_000_000)]
SmallCount = Annotated[int, Field(ge=1, le=1000)]
Width = Annotated[int, Field(ge=8, le=8192)]
Depth = Annotated[int, Field(ge=1, le=16)]

NO_ENCODER = "none"
RECENT_EPISODES = 30
DISCRIMINATED = ("svm", "gail", "sors")  # The rewards that have a discriminator.


def setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def unused(self) -> dict[str, str]:
        """The settings that would have no effect, each with why."""
        return {}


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


class VisionSettings(Settings):
    image_encoder: str = setting(
        "microsoft/resnet-18",
        f"Hub name or folder, to encode frames with. {NO_ENCODER} reads their state instead.",
        min_length=1,
    )


class SvmSettings(VisionSettings):
    disc_width: Width = setting(128, "Width of the discriminator.")
    disc_depth: Depth = setting(2, "Hidden layers of the discriminator.")
    disc_rate: float = setting(1e-3, "Learning rate of the discriminator.", gt=0)
    disc_noise: float = setting(0.3, "Noise on the discriminator's inputs in training.", ge=0)
    reward_updates: SmallCount = setting(4, "Gradient steps of a learned reward for each episode of RL.")
    timestep: bool = setting(False, "Let the discriminator see the time.")
    balance: bool = setting(True, "Give each task's successes and failures equal shares of a batch.")
    svm_form: Literal["logit", "log", "softplus", "odds", "probability"] = setting(
        "logit", "The bonus: log(f/(1−f)), log f, −log(1−f), f/(1−f) or f."
    )
    svm_weight: float = setting(0.3, "λ, the weight of the discriminator's bonus.", gt=0)
    svm_clip: float = setting(3.0, "β, the bound on that bonus before weighting.", gt=0)

    @model_validator(mode="after")
    def _finishing_beats_stalling(self) -> Self:
        if getattr(self, "reward", "svm") in ("svm", "gail") and self.svm_weight * self.svm_clip > 1:
            raise ValueError(
                "svm-weight × svm-clip must be at most 1, or stalling would pay more than finishing"
            )
        return self


class DiscriminatorSettings(SvmSettings):
    updates: Count = setting(400, "Gradient steps.")
    holdout: float = setting(0.25, "Share of episodes kept out of training, for the score.", gt=0, lt=1)


class RewardSettings(SvmSettings):
    reward: Literal["svm", "outcome", "gail", "rnd", "sors", "sasr", "gvl"] = setting(
        "svm",
        "What is added to the outcome: svm, nothing (outcome), gail, rnd, sors, sasr or gvl.",
    )
    bonus_weight: float = setting(0.6, "Largest bonus of rnd, sors, sasr and gvl.", gt=0, lt=1)


class SacSettings(Settings):
    critics: int = setting(2, "Critics in the ensemble.", ge=1, le=100)
    sac_width: Width = setting(128, "Width of the actor and critics.")
    sac_depth: Depth = setting(2, "Hidden layers of the actor and critics.")
    updates_per_decision: float = setting(2.0, "SAC updates for each decision made.", ge=0, le=100)
    discount: float = setting(0.95, "SAC's discount per decision.", gt=0, lt=1)
    actor_rate: float = setting(3e-4, "Learning rate of the actor.", gt=0)
    critic_rate: float = setting(1e-3, "Learning rate of the critics.", gt=0)
    target_rate: float = setting(0.01, "τ, how fast the target critics follow.", gt=0, le=1)
    restraint: float | None = setting(
        None,
        "Penalty on the size of the actor's output: by default 6 for DSRL, 1.5 for residual, 0.5 for RLPD.",
        ge=0,
    )
    state_noise: float | None = setting(
        None, "Noise on the states that SAC learns from: by default 0.2, or 0 for RLPD.", ge=0
    )
    residual_scale: float = setting(
        0.5, "Largest residual, in standard deviations of the actions.", gt=0, le=10
    )
    noise_bound: float = setting(1.5, "Largest shift of the starting noise under DSRL.", ge=0.5, le=10)
    hold: int = setting(4, "Steps for which RLPD holds each action.", ge=1, le=100)
    extraction: Literal["critic", "discriminator"] = setting(
        "critic", "What the actor maximises: the return, or the next bonus alone."
    )
    compile: Literal["auto", "always", "never"] = setting(
        "auto", "Compile SAC's update: always, never, or auto, when the run is long enough to repay it."
    )

    @property
    def actor_shape(self) -> dict[str, int]:
        return {"width": self.sac_width, "depth": self.sac_depth}


class LearningSettings(Settings):
    algo: Literal["auto", "residual", "dsrl", "dsrl-na", "rlpd", "best-of-n", "ppo"] = setting(
        "auto",
        "auto clones successes, beside dsrl or residual. Or name one of those, dsrl-na, "
        "rlpd, best-of-n or ppo.",
    )
    steps: int = setting(20_000, "Environment steps. Episodes under way are finished.", ge=0, le=10**9)
    iterations: Count | None = setting(None, "Stop after this many rounds of updates, even with steps left.")
    round_episodes: int = setting(10, "Episodes between updates.", ge=1, le=10_000)
    opening_episodes: SmallCount | None = setting(
        None, "Episodes of the base policy before any update. By default, a round, up to 10."
    )
    time_limit: Count | None = setting(None, "End training episodes at this step, if the task allows more.")
    patience: float | None = setting(
        None, "Or at this many times the median success's length.", ge=1, le=1000
    )
    until: float | None = setting(
        None,
        f"Stop once the last {RECENT_EPISODES} episodes succeed at this rate, even with steps left.",
        gt=0,
        le=1,
    )
    clone_updates: Count | None = setting(
        None, "Gradient steps of each cloning. By default 400 for each task, up to 1,600."
    )
    reclone: bool = setting(True, "Let auto clone again as its successes grow.")
    move_layouts: bool = setting(
        True, "Let auto clone each success on many layouts, if the state tells them."
    )
    keep_skills: bool = setting(True, "Keep the earlier policy, untouched, for every other prompt.")
    best_of: int = setting(16, "N, the chunks that best-of-n chooses among.", ge=2, le=256)


class FinetuneSettings(PpoSettings, SacSettings, RewardSettings, LearningSettings):
    """All four, with the general ones first in --help."""

    @model_validator(mode="after")
    def _extraction_has_a_discriminator(self) -> Self:
        if self.algo == "best-of-n" and self.reward not in ("svm", "gail"):
            raise ValueError("best-of-n ranks chunks by a discriminator, so it needs --reward svm or gail")
        if self.algo == "best-of-n" and self.timestep:
            raise ValueError("best-of-n cannot use --timestep, because a policy does not see the time")
        if self.extraction == "discriminator" and (self.reward == "outcome" or self.algo == "ppo"):
            raise ValueError("--extraction discriminator needs a learned reward and a SAC learner")
        return self

    def unused(self) -> dict[str, str]:
        sac = ("auto", "residual", "dsrl", "dsrl-na", "rlpd")
        learners = {
            **dict.fromkeys(PpoSettings.model_fields, ("ppo",)),
            **dict.fromkeys(SacSettings.model_fields, sac),
            **dict.fromkeys(("clone_updates", "reclone", "move_layouts"), ("auto",)),
            "residual_scale": ("auto", "residual"),
            "noise_bound": ("auto", "dsrl", "dsrl-na"),
            "hold": ("rlpd",),
            "best_of": ("best-of-n",),
            "keep_skills": (*sac[:-1], "best-of-n", "ppo"),
        }
        rewards = {
            **dict.fromkeys(
                ("disc_width", "disc_depth", "disc_rate", "reward_updates"), (*DISCRIMINATED, "rnd")
            ),
            **dict.fromkeys(("disc_noise", "timestep", "balance"), DISCRIMINATED),
            **dict.fromkeys(("svm_weight", "svm_clip"), ("svm", "gail")),
            "svm_form": ("svm",),
            "bonus_weight": ("rnd", "sors", "sasr", "gvl"),
        }
        return (
            {name: f"with --algo {self.algo}" for name, users in learners.items() if self.algo not in users}
            | {
                name: f"with --reward {self.reward}"
                for name, users in rewards.items()
                if self.reward not in users
            }
            | ({} if self.guard == "bridge" else {"bridge_weight": "without --guard bridge"})
        )


class VlmSettings(Settings):
    vlm_images: SmallCount = setting(16, "Most images in one request. Frames beyond that are tiled.")
    vlm_timeout: float = setting(120, "Seconds to wait for a server's reply.", gt=0, le=3600)
    vlm_tokens: Count | None = setting(
        None, "Most tokens in a reply, thinking included: by default 4096, or 256 for hf."
    )


def unused_vlm_settings(*models: str | None) -> dict[str, str]:
    asked = any(model not in (None, "offline") for model in models)
    return {} if asked else dict.fromkeys(VlmSettings.model_fields, "without a VLM")
