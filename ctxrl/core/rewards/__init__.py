"""Rewards for the learners."""
