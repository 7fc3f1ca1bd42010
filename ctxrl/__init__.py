"""Take a robot policy from near-zero success to a working skill."""


def correct_libero() -> None:
    """Give every stock LIBERO environment made after this call the benchmark's contacts and textures.

    robosuite's Lift, PickPlaceCan and NutAssemblySquare get the contacts too.
    Raises `ctxrl.core.errors.UsageError` if the installed MuJoCo cannot be corrected.
    """
    from ctxrl.backends.envs.libero.libraries import correct_stock_libero

    correct_stock_libero()
