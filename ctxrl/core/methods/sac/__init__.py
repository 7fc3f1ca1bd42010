"""Soft actor-critic, and the learners that are built on it."""
