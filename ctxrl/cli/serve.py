from typing import Annotated

from pydantic import StringConstraints

from ctxrl.cli.inputs import one_input
from ctxrl.cli.options import POSITIONAL, RunOptions, Text
from ctxrl.cli.serving import Prepared
from ctxrl.core.errors import UsageError
from ctxrl.core.settings import Settings, setting

SHARED = RunOptions.model_fields


class Options(Settings):
    policy: Annotated[Text | None, POSITIONAL] = setting(
        None, "A policy's folder, pi05:PATH_OR_HUB_ID or random. - reads a path from standard input."
    )
    host: Annotated[Text, StringConstraints(max_length=253)] = setting("127.0.0.1", "Address to listen on.")
    port: int = setting(8000, "Port to listen on. 0 takes any free one.", ge=0, le=65535)
    public: bool = setting(False, "Serve other machines without a key.")
    max_batch: int = setting(64, "Most requests in one pass of the policy.", ge=1, le=1024)
    max_message_mb: float = setting(8, "Largest request, in megabytes.", ge=0.001, le=1024)
    seed: Annotated[int, SHARED["seed"]]
    device: Annotated[str, SHARED["device"]]


def prepare(options: Options) -> Prepared:
    """Serve a policy over openpi's protocol. OPENPI_API_KEY, if set, is required of clients."""

    if not options.policy:
        raise UsageError("name a policy to serve: its folder, or pi05:PATH_OR_HUB_ID")
    spec = one_input(options.policy)

    import asyncio
    import ipaddress

    from ctxrl.backends.policies import load_policy
    from ctxrl.backends.policies.openpi import wire
    from ctxrl.backends.policies.openpi.server import Server, listen
    from ctxrl.backends.policies.openpi.service import Service
    from ctxrl.core.protocols import Demonstrator

    listener = listen(options.host, options.port)  # First, since a large policy takes a minute to load.
    host, port = listener.getsockname()[:2]
    if not (wire.authorization() or options.public or ipaddress.ip_address(host).is_loopback):
        listener.close()
        raise UsageError(
            f"anyone who reaches port {port} could use this policy; "
            f"set {wire.KEY_VARIABLE} to require a key, or give --public"
        )
    policy = load_policy(spec, [], options.device)
    if isinstance(policy, Demonstrator):
        raise UsageError("the scripted demonstrator reads the simulator, so it cannot be served")
    service = Service(policy, options.seed)
    server = Server(service, options.max_batch, round(options.max_message_mb * 1e6))
    url = f"openpi://{f'[{host}]' if ':' in host else host}:{port}"
    address = {"url": url, "host": host, "port": port, "policy": service.announcement.identity}
    return address, lambda: asyncio.run(server.run(listener))
