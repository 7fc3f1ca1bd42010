from ctxrl.core.settings import Settings, setting


class CloningSettings(Settings):
    section = "Cloning (--algo auto)"

    clone_rate: float | None = setting(
        None, "Peak learning rate of cloning. By default, the policy's own.", gt=0
    )
    clone_batch: int | None = setting(
        None, "Samples in each cloning update. By default, the policy's own.", ge=4, le=65_536
    )
