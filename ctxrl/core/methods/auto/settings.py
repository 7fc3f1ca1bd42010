from ctxrl.core.methods.cloning.settings import CloningSettings
from ctxrl.core.methods.sac.settings import DsrlSettings, ResidualSettings
from ctxrl.core.settings import Count, setting


class AutoSettings(DsrlSettings, ResidualSettings, CloningSettings):
    section = CloningSettings.section

    clone_updates: Count | None = setting(
        None, "Gradient steps of each cloning. By default 400 for each task, up to 1,600."
    )
    reclone: bool = setting(True, "Let auto clone again as its successes grow.")
    move_layouts: bool = setting(
        True, "Let auto clone each success on many layouts, if the state tells them."
    )
