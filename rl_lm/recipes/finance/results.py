"""From audit trails to `finance.json`, its table and its cautions."""

import datetime
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rl_lm.evaluation.studies import markdown_table
from rl_lm.recipes.finance.measures import measures, sharpe
from rl_lm.recipes.finance.options import RULES
from rl_lm.recipes.finance.walk import Trail

_SHOWN = ("sharpe", "sharpe_error", "wealth", "drawdown", "turnover")
_COSTS = ("training_seconds", "lm_calls_training", "lm_calls_trading")


def summary(trails: Sequence[Trail]) -> dict[str, Any]:
  """Joins one agent's folds."""
  records = [record for trail in trails for record in trail.records]
  trades = [record["position"] - record["held"] for record in records]
  return {
    **measures([record["outcome"]["net"] for record in records], trades),
    "sharpe_by_fold": [sharpe([r["outcome"]["net"] for r in trail.records]) for trail in trails],
    "training_seconds": sum(trail.card["seconds"] for trail in trails),
    "lm_calls_training": sum(trail.card["lm_calls"] for trail in trails),
    "lm_calls_trading": sum(record["lm_calls"] for record in records),
    "texts_left_out": sum(record["inputs"].get("left_out", 0) for record in records),
  }


def agent_cautions(agents: Mapping[str, Mapping[str, Any]], plausible: float) -> Iterator[str]:
  """A text that was stamped too early survives the causality check, but shows in the profit."""
  for name, found in agents.items():
    reads_text = name not in (*RULES, "prices")
    if reads_text and found["sharpe"] - 2 * found["sharpe_error"] > plausible:
      yield (
        f"The Sharpe ratio of {name}, {found['sharpe']:.1f}, is well above "
        f"finance.plausible_sharpe ({plausible}). Check that no text is stamped too early."
      )
    if count := found["texts_left_out"]:
      yield f"{count} texts did not fit rollout.max_prompt_tokens when {name} traded."


def memory_cautions(
  traded: Sequence[datetime.datetime], cutoff: datetime.date | None
) -> Iterator[str]:
  """No split keeps a pretrained model from remembering what really happened."""
  if cutoff is None:
    yield "The model may remember these days. Set finance.knowledge_cutoff to its training cut-off."
  elif known := sum(close.date() <= cutoff for close in traded):
    yield (
      f"{known} of the {len(traded)} traded days are not after finance.knowledge_cutoff "
      f"({cutoff}), so the model may remember them."
    )


def table(results: Mapping[str, Any]) -> str:
  """Returns the agents' figures as Markdown, under a line that says which days they are of."""
  rows = (
    [name, *(f"{found[key]:.2f}" for key in _SHOWN), *(round(found[key]) for key in _COSTS)]
    for name, found in results["agents"].items()
  )
  header = [key.replace("_", " ") for key in ("", *_SHOWN, *_COSTS)]
  return f"{results['days']} {results['block']} days, after costs\n{markdown_table(header, rows)}"
