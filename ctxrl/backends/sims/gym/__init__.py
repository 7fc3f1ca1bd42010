"""Any Gymnasium environment that reports success."""
