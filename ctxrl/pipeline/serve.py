"""Serve a policy over openpi's protocol. OPENPI_API_KEY, if set, is required of clients."""

import asyncio
import ipaddress

from ctxrl.backends.policies import load_policy
from ctxrl.backends.policies.openpi import wire
from ctxrl.backends.policies.openpi.server import Server, listen
from ctxrl.backends.policies.openpi.service import Service
from ctxrl.core.errors import UsageError
from ctxrl.core.protocols import Demonstrator, has_memory
from ctxrl.pipeline.commands import ServeOptions
from ctxrl.pipeline.options import ReadyServer


def serve(options: ServeOptions) -> ReadyServer:
    listener = listen(options.host, options.port)  # First, since a large policy takes a minute to load.
    host, port = listener.getsockname()[:2]
    if not (wire.authorization() or options.public or ipaddress.ip_address(host).is_loopback):
        listener.close()
        raise UsageError(
            f"anyone who reaches port {port} could use this policy; "
            f"set {wire.KEY_VARIABLE} to require a key, or give --public"
        )
    policy = load_policy(options.policy, [], options.device)
    if isinstance(policy, Demonstrator):
        raise UsageError("the scripted demonstrator reads the simulator, so it cannot be served")
    if has_memory(policy):
        raise UsageError("this policy has memory, and openpi's protocol does not say when an episode begins")
    service = Service(policy, options.seed)
    server = Server(service, options.max_batch, round(options.max_message_mb * 1e6))
    url = f"openpi://{f'[{host}]' if ':' in host else host}:{port}"
    address = {"url": url, "host": host, "port": port, "policy": service.announcement.identity}
    return address, lambda: asyncio.run(server.run(listener))
