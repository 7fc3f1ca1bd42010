"""One function for each command: find the inputs, open the artifact, call core."""
