"""PPO for flow policies."""
