"""Loading pretrained models by name, without transformers' chatter or tracebacks."""

import contextlib
from collections.abc import Iterator
from types import ModuleType

from ctxrl.core.errors import UsageError


@contextlib.contextmanager
def loading(what: str) -> Iterator[ModuleType]:
    """Gives `transformers`, which takes seconds to import."""
    import huggingface_hub
    import transformers

    for library in (transformers, huggingface_hub):
        library.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except (OSError, ValueError, ImportError) as error:
        raise UsageError(f"cannot load {what}: {str(error).strip().splitlines()[0]}") from error
