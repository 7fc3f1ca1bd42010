"""What runs beside a user's code. It needs only NumPy and Python 3.8, and imports nothing from ctxrl."""
