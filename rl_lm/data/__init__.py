"""Reads data sets into examples, and packs episodes into batches."""

from rl_lm.data.examples import read_examples

__all__ = ["read_examples"]
