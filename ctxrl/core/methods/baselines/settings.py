from ctxrl.core.methods.svm.settings import DiscriminatorSettings, RewardNetworkSettings
from ctxrl.core.settings import Settings, setting


class BonusSettings(Settings):
    section = "Other rewards (--reward rnd, sors, sasr or gvl)"

    bonus_weight: float = setting(0.6, "Largest bonus of rnd, sors, sasr and gvl.", gt=0, lt=1)


class RndSettings(BonusSettings, RewardNetworkSettings):
    pass


class SorsSettings(BonusSettings, DiscriminatorSettings):
    pass
