"""The learners and rewards by name. Each is imported when it is chosen, so that `--help` needs no torch."""

import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import model_validator

from ctxrl.core.finetune.settings import LoopSettings
from ctxrl.core.methods.auto.settings import AutoSettings
from ctxrl.core.methods.baselines.settings import BonusSettings, RndSettings, SorsSettings
from ctxrl.core.methods.ppo.settings import PpoSettings
from ctxrl.core.methods.sac.settings import DsrlSettings, ResidualSettings, RlpdSettings
from ctxrl.core.methods.svm.settings import BestOfNSettings, ClippedBonusSettings, SvmSettings
from ctxrl.core.settings import Settings, setting


@dataclass(frozen=True)
class Method:
    path: str  # MODULE:CLASS, within this package.
    settings: type[Settings] = Settings  # The options that it reads. Other methods' are refused with it.

    def load(self) -> Any:
        return pkgutil.resolve_name(f"{__package__}.{self.path}")


LEARNERS = {
    "auto": Method("sac.residual:ResidualSac", AutoSettings),  # `auto.loop` steers instead, where it can.
    "residual": Method("sac.residual:ResidualSac", ResidualSettings),
    "dsrl": Method("sac.dsrl:Dsrl", DsrlSettings),
    "dsrl-na": Method("sac.dsrl:NoiseAliasedDsrl", DsrlSettings),
    "rlpd": Method("sac.rlpd:Rlpd", RlpdSettings),
    "best-of-n": Method("svm.best_of_n:BestOfN", BestOfNSettings),
    "ppo": Method("ppo.learner:Ppo", PpoSettings),
}
REWARDS = {
    "svm": Method("svm.reward:SvmReward", SvmSettings),
    "outcome": Method("baselines.learned:Reward"),
    "gail": Method("baselines.learned:GailReward", ClippedBonusSettings),
    "rnd": Method("baselines.learned:RndReward", RndSettings),
    "sors": Method("baselines.learned:SorsReward", SorsSettings),
    "sasr": Method("baselines.learned:SasrReward", BonusSettings),
    "gvl": Method("baselines.gvl:GvlReward", BonusSettings),
}

if TYPE_CHECKING:
    LearnerName = str
    RewardName = str
else:
    LearnerName, RewardName = Literal[*LEARNERS], Literal[*REWARDS]


class FinetuneSettings(
    RndSettings,
    SorsSettings,
    SvmSettings,
    BestOfNSettings,
    PpoSettings,
    RlpdSettings,
    AutoSettings,
    LoopSettings,
):
    """Those of the loop and of every method, in the reverse of their order in --help."""

    algo: LearnerName = setting("auto", f"The learner: {', '.join(LEARNERS)}.")
    reward: RewardName = setting("svm", f"What is added to the outcome: {', '.join(REWARDS)}.")

    @model_validator(mode="after")
    def _methods_fit_together(self) -> Self:
        if self.algo == "best-of-n" and self.reward not in ("svm", "gail"):
            raise ValueError("best-of-n ranks chunks by a discriminator, so it needs --reward svm or gail")
        if self.algo == "best-of-n" and self.timestep:
            raise ValueError("best-of-n cannot use --timestep, because a policy does not see the time")
        if self.extraction == "discriminator" and (self.reward == "outcome" or self.algo == "ppo"):
            raise ValueError("--extraction discriminator needs a learned reward and a SAC learner")
        return self

    def unused(self) -> dict[str, str]:
        unused = {} if self.guard == "bridge" else {"bridge_weight": "without --guard bridge"}
        for flag, methods, chosen in (("algo", LEARNERS, self.algo), ("reward", REWARDS, self.reward)):
            names = {name for method in methods.values() for name in method.settings.model_fields}
            unused |= dict.fromkeys(
                names - {*methods[chosen].settings.model_fields}, f"with --{flag} {chosen}"
            )
        return unused | ({"keep_skills": "with --algo rlpd"} if self.algo == "rlpd" else {})
