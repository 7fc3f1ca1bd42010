from typing import Literal

from ctxrl.core.settings import Depth, Settings, Width, setting


class SacSettings(Settings):
    section = "SAC (--algo auto, dsrl, dsrl-na, residual or rlpd)"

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
        "Action penalty, on the actor's output: by default 6 for DSRL, 1.5 for residual, 0.5 for RLPD.",
        ge=0,
    )
    state_noise: float | None = setting(
        None, "Noise on the states that SAC learns from: by default 0.2, or 0 for RLPD.", ge=0
    )
    extraction: Literal["critic", "discriminator"] = setting(
        "critic", "What the actor maximises: the return, or the next bonus alone."
    )
    compile: Literal["auto", "always", "never"] = setting(
        "auto", "Compile SAC's update: always, never, or auto, when the run is long enough to repay it."
    )

    @property
    def actor_shape(self) -> dict[str, int]:
        return {"width": self.sac_width, "depth": self.sac_depth}


class DsrlSettings(SacSettings):
    section = "DSRL (--algo auto, dsrl or dsrl-na)"

    noise_bound: float = setting(1.5, "Largest shift of the starting noise under DSRL.", ge=0.5, le=10)


class ResidualSettings(SacSettings):
    section = "Residual RL (--algo auto or residual)"

    residual_scale: float = setting(
        0.5, "Largest residual, in standard deviations of the actions.", gt=0, le=10
    )


class RlpdSettings(SacSettings):
    section = "RLPD (--algo rlpd)"

    hold: int = setting(4, "Steps for which RLPD holds each action.", ge=1, le=100)
