"""Take a robot policy from near-zero success to a working skill."""
