from ctxrl.core.settings import Count, Settings, SmallCount, setting

RECENT_EPISODES = 30


class LoopSettings(Settings):
    section = "Rounds and their budget"

    steps: int = setting(20_000, "Environment steps to spend.", ge=0, le=10**9)
    iterations: Count | None = setting(None, "Stop after this many rounds of updates, even with steps left.")
    round_episodes: int = setting(10, "Episodes between updates.", ge=1, le=10_000)
    opening_episodes: SmallCount | None = setting(
        None, "Episodes of the base policy before any update. By default, a round, up to 10."
    )
    time_limit: Count | None = setting(None, "End training episodes at this step, if the task allows more.")
    until: float | None = setting(
        None,
        f"Stop once the last {RECENT_EPISODES} episodes succeed at this rate, even with steps left.",
        gt=0,
        le=1,
    )
    keep_skills: bool = setting(True, "Keep the earlier policy, untouched, for every other prompt.")
