"""Reads a judge's verdict, and rewards it and the search that led to it."""

import dataclasses
import re
from collections.abc import Sequence

from rl_lm.errors import UserError
from rl_lm.options import check_at_least
from rl_lm.recipes.openrm.rows import SLOTS, tool_of
from rl_lm.rollout.seams import Handle
from rl_lm.rollout.tools import calls_in
from rl_lm.types import Episode, Example, Group, Outcome, Score

_VERDICT = re.compile(r"<answer>\s*([AB])\s*</answer>")


def verdict_of(turns: Sequence[str]) -> str | None:
  """Returns A or B, if the judge's own turns hold one verdict, and the last has it and no call."""
  found = _VERDICT.search(turns[-1])
  alone = sum(len(_VERDICT.findall(turn)) for turn in turns) == 1
  return found[1] if found and alone and not calls_in(turns[-1]) else None


@dataclasses.dataclass(frozen=True)
class VerdictReward:
  """R = R_verdict * (1 + `tool_bonus` * R_tool), or if not `gated`, R_verdict + that bonus.

  R_tool is 1 if there was a call, and every call was valid and went to the pair's `tool`.
  """

  tool_bonus: float = 0.5
  gated: bool = True

  needs_answer = True
  needs_timeout = False

  def __post_init__(self) -> None:
    check_at_least(0, "verdict", tool_bonus=self.tool_bonus)

  def check_examples(self, examples: Sequence[Example]) -> None:
    """Refuses rows that are not questions for a judge."""
    if odd := next((example for example in examples if example.answer not in SLOTS), None):
      raise UserError(
        f"{odd.id}: the reward verdict needs the answer A or B, and not {odd.answer!r:.40}. Give "
        "pairs of responses, and set data.row_function=judged_pair."
      )

  def __call__(self, episodes: Group) -> list[Score]:
    return [self._score(episode) for episode in episodes]

  def _score(self, episode: Episode) -> Score:
    verdict = _verdict(episode)
    right, searched = verdict == episode.example.answer, _used_right_tool(episode)
    total = right + self.tool_bonus * (searched and (right or not self.gated))
    outcome = Outcome.CORRECT if right else Outcome.WRONG if verdict else Outcome.MALFORMED
    return Score(float(total), {"right_tool": float(searched)}, outcome)


def judge_rates(groups: Sequence[Group], run: Handle) -> dict[str, float | None]:
  """Returns the share that used the right tool, where one is named, and of verdicts that are A."""
  episodes = [episode for group in groups for episode in group]
  named = [_used_right_tool(episode) for episode in episodes if tool_of(episode.example)]
  first = [verdict == SLOTS[0] for verdict in map(_verdict, episodes) if verdict]
  shares = {"right_tool": named, "chose_a": first}
  return {name: sum(found) / len(found) if found else None for name, found in shares.items()}


def _turns(episode: Episode) -> list[str]:
  return [m["content"] for m in episode.messages if m["role"] == "assistant"] or [episode.text]


def _verdict(episode: Episode) -> str | None:
  return None if episode.truncated else verdict_of(_turns(episode))


def _used_right_tool(episode: Episode) -> bool:
  """A call that got no result, as one past the cap, is not valid."""
  calls, tool = sum(len(calls_in(turn)) for turn in _turns(episode)), tool_of(episode.example)
  results = (message for message in episode.messages if message["role"] == "tool")
  return 0 < calls == sum(m.get("name") == tool and not m.get("failed") for m in results)
