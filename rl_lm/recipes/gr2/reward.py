"""GR2's conditional reward, and the figures that an evaluation reports."""

import math
import statistics
from collections.abc import Sequence

from rl_lm.errors import UserError
from rl_lm.options import check_within
from rl_lm.recipes.gr2.responses import Ranking, read
from rl_lm.rollout.seams import Handle
from rl_lm.types import Episode, Example, Group, Outcome, Score


class RankGain:
  """R = (pre - post) / K, for the target's ranks among K, plus a bonus for a sound response.

  Args:
    format_bonus: The paper's alpha.
    conditional: Whether the bonus needs the target to have risen, or to have come in first. If not,
      copying the incoming order is a safe way to earn it.
  """

  needs_answer = True
  needs_timeout = False

  def __init__(self, *, format_bonus: float = 0.1, conditional: bool = True) -> None:
    check_within(0, 1, "rank_gain", format_bonus=format_bonus)
    self._bonus, self._conditional = format_bonus, conditional

  def check_examples(self, examples: Sequence[Example]) -> None:
    """Refuses rows that are not lists."""
    if examples and "incoming_rank" not in examples[0].fields:
      raise UserError("The reward rank_gain grades lists. Set data.row_function=ranked_lists.")

  def __call__(self, episodes: Group) -> list[Score]:
    return [self._score(*_ranks(episode)) for episode in episodes]

  def _score(self, ranking: Ranking, pre: int, post: int) -> Score:
    gain = (pre - post) / len(ranking.order)
    earns = ranking.well_formed and (gain > 0 or pre == 1 or not self._conditional)
    parts = {"rank": gain, "bonus": self._bonus * earns, "copied": float(ranking.copies)}
    outcome = Outcome.CORRECT if post == 1 else Outcome.WRONG
    # Rounded, or a place lost with the bonus could differ from an equal reward, as if by a signal.
    total = round(gain + parts["bonus"], 12)
    return Score(total, parts, outcome if ranking.well_formed else Outcome.MALFORMED)


class RankingFigures:
  """Recall and NDCG at each of `depths`, of the policy's order as repaired and of the incoming."""

  def __init__(self, *, depths: Sequence[int] = (1, 3, 5)) -> None:
    if not isinstance(depths, list | tuple) or not all(type(k) is int and k > 0 for k in depths):
      raise UserError(f"ranking_figures.depths is {depths!r}, but must be such as (1, 5).")
    self._depths = depths

  def __call__(self, groups: Sequence[Group], run: Handle) -> dict[str, float]:
    rankings, pre, post = zip(*(_ranks(e) for group in groups for e in group), strict=True)
    figures = {"copied": statistics.fmean(ranking.copies for ranking in rankings)}
    figures["unchanged"] = statistics.fmean(r.order == sorted(r.order) for r in rankings)
    for prefix, ranks in (("", post), ("incoming/", pre)):
      for k in self._depths:
        figures[f"{prefix}recall@{k}"] = statistics.fmean(rank <= k for rank in ranks)
        if k > 1:  # At 1 it is the recall.
          gains = ((rank <= k) / math.log2(rank + 1) for rank in ranks)
          figures[f"{prefix}ndcg@{k}"] = statistics.fmean(gains)
    return figures


def _ranks(episode: Episode) -> tuple[Ranking, int, int]:
  """Returns the response as read, and the target's rank before and after it, from 1."""
  fields = episode.example.fields
  ranking, pre = read(episode.text, len(fields["candidates"])), fields["incoming_rank"]
  return ranking, pre, ranking.order.index(pre) + 1
