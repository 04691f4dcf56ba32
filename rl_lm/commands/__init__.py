"""The modes of `python -m rl_lm.main`, and the turning of a config's names into objects."""
