"""Held-out statistics, cascades and the HTML report."""
