"""A policy in a user's own code, or in LeRobot's, which may run under another interpreter."""
