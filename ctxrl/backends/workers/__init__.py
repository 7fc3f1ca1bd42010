"""Places where simulators run."""
