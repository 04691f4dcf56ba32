"""Merges models that were tuned from one base."""

from rl_lm.merging.iso import iso_merge, merge_matrix

__all__ = ["iso_merge", "merge_matrix"]
