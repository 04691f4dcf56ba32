"""Homura (arXiv 2601.10187): translation within a budget of syllables. See docs/homura.md."""
