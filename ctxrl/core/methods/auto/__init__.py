"""The default learner: self-imitation of every success, beside DSRL or residual RL."""
