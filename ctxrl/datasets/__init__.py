"""What ctxrl keeps on disk: episode stores and the artifacts around them."""
