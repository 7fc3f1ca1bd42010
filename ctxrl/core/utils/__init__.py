"""What is not about robots."""
