"""Options that ride in a policy's name, as in `pi05:PATH?replan=10&stats=FILE`."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

import pydantic

from ctxrl.core.errors import UsageError, unknown
from ctxrl.core.settings import Settings, first_fault


def split_spec[Options: Settings](spec: str, options: type[Options]) -> tuple[str, Options]:
    """What precedes the `?`, and the options after it."""
    name, _, query = spec.partition("?")
    given: dict[str, str] = {}
    for pair in filter(None, query.split("&")):
        key, _, value = pair.partition("=")
        if key not in options.model_fields:
            raise unknown("policy option", key, options.model_fields)
        if key in given or not value:
            raise UsageError(f"the policy option {key} takes exactly one value, as in ?{key}=VALUE")
        given[key] = unquote(value)
    return unquote(name), validated(options, given, "bad policy option")


def join_spec(name: str, options: Settings) -> str:
    def escaped(value: object) -> str:
        return re.sub(r"[%&?]", lambda found: quote(found[0]), str(value))

    pairs = [f"{key}={escaped(value)}" for key, value in options.model_dump(exclude_defaults=True).items()]
    return escaped(name) + ("?" + "&".join(pairs) if pairs else "")


def validated[Options: Settings](settings: type[Options], values: Mapping[str, Any], context: str) -> Options:
    try:
        return settings.model_validate(values)
    except pydantic.ValidationError as invalid:
        error, reason = first_fault(invalid)
        raise UsageError(f"{' '.join([context, *map(str, error['loc'])])}: {reason}") from None
