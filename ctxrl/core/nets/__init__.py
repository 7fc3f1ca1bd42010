"""What networks share: encoders, flow matching, and weights on disk."""
