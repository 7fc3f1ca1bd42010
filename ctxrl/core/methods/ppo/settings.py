from ctxrl.core.methods.pde.settings import CurriculumSettings
from ctxrl.core.settings import Count, SmallCount, setting


class PpoSettings(CurriculumSettings):
    section = "PPO (--algo ppo)"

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
