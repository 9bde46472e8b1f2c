"""Training: a run's config, inputs, builder, loop and run directory."""
