"""Prompt-Driven Exploration (arXiv 2607.08837)."""
