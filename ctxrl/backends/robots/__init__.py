"""Real robots, and who labels their episodes and resets their scenes: an operator, hooks or a VLM."""
