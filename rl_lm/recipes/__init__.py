"""Recipes: functions that take a `Job`, call its stages in order, and return the results."""

from rl_lm.recipes.rlvr import rlvr

RECIPES = {"rlvr": rlvr}
