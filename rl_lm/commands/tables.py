"""The closing tables."""

from collections.abc import Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

_RATES = ("correct", "wrong", "abstain")


def print_results(results: Mapping[str, Any]) -> None:
  """Prints the contents of `eval.json`: a table for each set, and the first one's levels."""
  if not (times := [time for time in ("before", "after") if time in results]):
    return
  # Names of sets and levels are the user's text, and not markup.
  console = Console(markup=False, emoji=False, highlight=False)
  for name, last in results["after"]["sets"].items():
    title = f"{name}: {last['examples']} prompts, 95% intervals"
    table = Table("", *times, title=title, box=box.SIMPLE_HEAD, min_width=len(title))
    more = dict.fromkeys([*(key for key in last if "@" in key), *last.get("figures", ())])
    for key in (*_RATES, "malformed", "score", "reward", *more):
      table.add_row(key, *(_with_interval(results[time]["sets"][name], key) for time in times))
    console.print(table)
  if levels := results["after"].get("by_level"):
    table = Table("level", *_RATES, title=" -> ".join(times), box=box.SIMPLE_HEAD)
    for level in levels:
      steps = [results[time]["by_level"][level] for time in times]
      table.add_row(level, *(" -> ".join(_number(step[key]) for step in steps) for key in _RATES))
    console.print(table)
  if "reward" in (gain := results.get("gain") or {}):
    low, high = gain["reward_interval"]
    console.print("This reward grades nothing, so `correct` means that it reached eval.correct_at.")
    console.print(f"The reward changed by {gain['reward']:+.3f} [{low:+.3f}, {high:+.3f}].")
  elif gain.get("interval"):
    low, high = gain["interval"]
    console.print(f"The score changed by {gain['score']:+.3f} [{low:+.3f}, {high:+.3f}].")


def _with_interval(summary: Mapping[str, Any], key: str) -> str:
  if not (interval := summary["intervals"].get(key)):
    return _number(summary.get(key))
  return f"{_number(summary[key])} [{interval[0]:.3f}, {interval[1]:.3f}]"


def _number(value: float | None) -> str:
  return "-" if value is None else f"{value:.3f}"
