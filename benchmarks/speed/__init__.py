"""Times a training step in rl_lm and in its peers. docs/performance.md has the results."""
