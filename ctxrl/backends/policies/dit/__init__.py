"""The diffusion-transformer policy."""
