"""A judge of the stories of `task:stories`, for tests and studies."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from rl_lm.recipes.rrr import wording
from rl_lm.recipes.rrr.stages import NAMES
from rl_lm.rewards.judges import Reply
from rl_lm.tasks import stories
from rl_lm.types import Messages


class GrammarJudge:
  """Answers the questions of `judge.ask=write` exactly, from the grammar."""

  needs_timeout = False

  def generate(self, prompts: Sequence[Messages], **_: Any) -> list[Reply]:
    return [self._reply(prompt[0]["content"]) for prompt in prompts]

  def labels(self, story: Sequence[str]) -> str:
    return stories.stages_of(story)

  def ratings(self, story: Sequence[str]) -> Mapping[str, int]:
    return stories.ratings_of(story)

  def _reply(self, asked: str) -> Reply:
    story = re.findall(r"^\d+\. (.*)", asked, re.MULTILINE)
    if asked.endswith(wording.RATINGS):
      return Reply("\n".join(f"{name}: {x}" for name, x in self.ratings(story).items()))
    return Reply("\n".join(f"{i}: {NAMES[x]}" for i, x in enumerate(self.labels(story), 1)))
