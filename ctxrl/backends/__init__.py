"""Implementations of the protocols in `ctxrl.core.protocols`."""
