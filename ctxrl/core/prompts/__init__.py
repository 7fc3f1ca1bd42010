"""Prompt-Driven Exploration: finding wordings under which a policy succeeds."""
