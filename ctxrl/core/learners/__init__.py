"""Ways to improve a policy from episodes."""
