"""openpi's websocket protocol: a client, a server, and the observations that they exchange."""
