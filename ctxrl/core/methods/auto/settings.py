from ctxrl.core.methods.cloning.settings import CloningSettings
from ctxrl.core.methods.sac.settings import DsrlSettings, ResidualSettings
from ctxrl.core.settings import Count, setting


class AutoSettings(DsrlSettings, ResidualSettings, CloningSettings):
    section = CloningSettings.section

    clone_updates: Count | None = setting(
        None,
        "Gradient steps of each cloning. By default 400 for each task, up to 1,600, and more on thumbnails.",
    )
    reclone: bool = setting(True, "Let auto clone again as its successes grow.")
    move_layouts: bool = setting(True, "Let auto clone each success on many layouts, in LIBERO.")
    drawn_frames: Count | None = setting(
        None, "Steps to render on other layouts for each cloning. By default 4,000 a task, up to 20,000."
    )
    search: bool = setting(True, "Let auto try reworded prompts on a simulated task that has no success.")
    rollouts_only: bool = setting(
        False, "Learn as on a real arm: without moved layouts, replays or credit for other tasks' goals."
    )

    @property
    def moves_layouts(self) -> bool:
        return self.move_layouts and not self.rollouts_only
