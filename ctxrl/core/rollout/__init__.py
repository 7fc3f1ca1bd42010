"""The one loop that steps a robot, and who schedules it."""
