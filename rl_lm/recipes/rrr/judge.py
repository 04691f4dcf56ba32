"""Has a judge find a story's narrativity, and rate it as logical, rational and complete."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rl_lm.errors import UserError, choose
from rl_lm.recipes.rrr import wording
from rl_lm.recipes.rrr.stages import LABELS, NAMES, expected_narrativity, narrativity
from rl_lm.rewards.judged import ask_probabilities
from rl_lm.rewards.judges import Failure, Judge, Reply, make_judge
from rl_lm.types import Messages

Story: TypeAlias = tuple[str, ...]  # Its sentences.
OPTIONS = {"ask": "write", "reply_tokens": 128}
_METHODS = {"write": "generate", "each": "probabilities", "digit": "probabilities"}


class Finding(NamedTuple):
  """What the judge made of a story.

  Attributes:
    scores: By name.
    labels: The likeliest stage of each sentence, if it was asked for those.
    retried: Whether its first reply could not be read.
  """

  scores: Mapping[str, float]
  labels: str = ""
  retried: bool = False


class StoryJudge:
  """Asks a `Judge` about stories.

  Args:
    model: As for `make_judge`.
    ask: With `write` the judge lists all labels, or all ratings, in one reply. The other two take
      expected scores from its chances, which any model has: `each` asks for one sentence's stage
      at a time, and `digit` for the narrativity itself. Both ask for one rating at a time.
    reply_tokens: The longest written reply.
    section: Of the config, for messages.
    **options: For `make_judge`.
  """

  def __init__(
    self,
    model: str | Judge = "",
    *,
    ask: str = "write",
    reply_tokens: int = 128,
    section: str = "judge",
    **options: Any,
  ) -> None:
    method = choose(f"{section}.ask", ask, _METHODS)
    if type(reply_tokens) is not int or reply_tokens < 1:
      raise UserError(f"{section}.reply_tokens is {reply_tokens!r}, but must be 1 or more.")
    self.model = make_judge(model, section=section, **options)
    if not hasattr(self.model, method):
      raise UserError(f"{section}.ask={ask} needs a judge with the method `{method}`.")
    self._ask, self._reply_tokens, self._section = ask, reply_tokens, section

  def narrativity(self, stories: Sequence[Story]) -> list[Finding | Failure]:
    """Finds the score `narrativity`, from 1 to 5."""
    if self._ask == "write":
      return self._written(stories, lambda story: wording.all_stages(len(story)), _labelled)
    if self._ask == "digit":
      found = self._chances(stories, lambda story: [wording.NARRATIVITY], [*"12345"])
      return [f if isinstance(f, Failure) else Finding({"narrativity": _mean(*f)}) for f in found]
    found = self._chances(
      stories,
      lambda story: [wording.one_stage(i + 1) for i in range(len(story))],
      [*NAMES.values()],
    )
    return [f if isinstance(f, Failure) else _by_sentence(f) for f in found]

  def ratings(self, stories: Sequence[Story]) -> list[Finding | Failure]:
    """Finds `logical`, `rational`, `complete` and the least of them, `min_lrc`, from 1 to 3."""
    if self._ask == "write":
      return self._written(stories, lambda story: wording.RATINGS, _read_ratings)
    tasks = [wording.one_rating(name) for name in wording.CRITERIA]
    return [
      f
      if isinstance(f, Failure)
      else _rated(dict(zip(wording.CRITERIA, map(_mean, f), strict=True)))
      for f in self._chances(stories, lambda story: tasks, [*"123"])
    ]

  def _chances(
    self, stories: Sequence[Story], tasks: Callable[[Story], list[str]], verdicts: Sequence[str]
  ) -> list[list[np.ndarray] | Failure]:
    asked = [[wording.question(story, task) for task in tasks(story)] for story in stories]
    answers = iter(ask_probabilities(self.model, list(itertools.chain(*asked)), verdicts))
    found: list[Any] = [[next(answers) for _ in own] for own in asked]
    return [next((f for f in own if isinstance(f, Failure)), own) for own in found]

  def _written(
    self,
    stories: Sequence[Story],
    task: Callable[[Story], str],
    read: Callable[[str, Story], Finding | None],
  ) -> list[Finding | Failure]:
    """Asks once more for the replies that cannot be read. An outage has had its retries."""
    due = {place: wording.question(story, task(story)) for place, story in enumerate(stories)}
    found: dict[int, Finding | Failure] = {}
    for retried in (False, True):
      asked, due = due, {}
      for place, reply in zip(asked, self._generate([*asked.values()]), strict=True):
        if isinstance(reply, Failure):
          found[place] = reply
        elif finding := read(_whole_lines(reply), stories[place]):
          found[place] = finding._replace(retried=retried)
        else:
          found[place], due[place] = self._unread(reply), wording.again(asked[place], reply.text)
    return [found[place] for place in range(len(stories))]

  def _generate(self, prompts: Sequence[Messages]) -> Sequence[Reply | Failure]:
    replies = self.model.generate(prompts, max_new_tokens=self._reply_tokens) if prompts else []
    if len(replies) != len(prompts) or not all(isinstance(r, Reply | Failure) for r in replies):
      raise UserError(
        f"The judge gave {replies!r:.80}, and not a Reply or Failure for each prompt."
      )
    return replies

  def _unread(self, reply: Reply) -> Failure:
    longer = f"raise {self._section}.reply_tokens or " if reply.truncated else ""
    return Failure(
      f"Asked twice, the judge did not keep to the form: {reply.text!r:.200}. If that is common, "
      f"{longer}set {self._section}.ask=each."
    )


def _whole_lines(reply: Reply) -> str:
  """The limit may have cut `None` down to the label `N`."""
  return reply.text.rpartition("\n")[0] if reply.truncated else reply.text


def _labelled(reply: str, story: Story) -> Finding | None:
  labels = wording.read_labels(reply, len(story))
  return Finding({"narrativity": narrativity(labels)}, labels) if labels else None


def _by_sentence(chances: Sequence[np.ndarray]) -> Finding:
  labels = "".join(LABELS[sentence.argmax()] for sentence in chances)
  return Finding({"narrativity": expected_narrativity(chances)}, labels)


def _read_ratings(reply: str, story: Story) -> Finding | None:
  return _rated(ratings) if (ratings := wording.read_ratings(reply)) else None


def _rated(ratings: Mapping[str, float]) -> Finding:
  return Finding({**ratings, "min_lrc": min(ratings.values())})


def _mean(chances: np.ndarray) -> float:
  """Of the digits from 1."""
  return float(chances @ np.arange(1, len(chances) + 1))
