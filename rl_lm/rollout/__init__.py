"""From examples to scored groups: prompt sources, environments and collectors."""
