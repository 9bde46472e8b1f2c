"""The declaration of options, their composition with Hydra's config groups, and plugins."""
