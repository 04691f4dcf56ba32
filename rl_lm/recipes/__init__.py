"""Recipes, which take a `Job` and call its stages in order, and the seams of single papers."""
