"""Pi0.5 and Pi0, on the models in `transformers`."""
