"""The workdir: its format, its checkpoints, and what keeps its files safe."""
