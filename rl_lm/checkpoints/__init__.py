"""The workdir's format, and Orbax checkpoints in it."""
