"""Recommendation as sequential decisions: a simulated user's visit is an episode.

It is the default recipe with a row function, an environment, a reward and an advantage of its own.
See docs/sequential_rec.md.
"""
