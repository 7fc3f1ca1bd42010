"""The methods, written against protocols. Nothing here imports a backend."""
