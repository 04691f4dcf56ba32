"""A collector that samples nothing: it replays the responses and rewards in the data's rows."""

import dataclasses
import itertools
import math
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from absl import logging
from ml_collections import ConfigDict

from rl_lm.data.columns import get, is_blank
from rl_lm.errors import UserError
from rl_lm.objectives.supervised import supervised_objective
from rl_lm.programs import build_once
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.rollout.seams import Collector, Handle, declares
from rl_lm.types import Episode, Example, Group, Score

_RESPONSE_FIELDS = ("response", "completion")
_TRUTH = {"true": 1.0, "false": 0.0}
_ABSENT = object()


@dataclasses.dataclass
class _Replay:
  """Makes each row a group of one off-policy episode."""

  plain: GroupCollector
  encode: PromptEncoder
  response_field: str
  reward_field: str
  logprobs: bool
  _warned: bool = False
  group_size = 1

  def __call__(self, examples: Sequence[Example], run: Handle) -> list[Group]:
    episodes = [self._episode(example, run) for example in examples]
    if self.logprobs:
      found = run.outputs(episodes, build_once(supervised_objective))
      episodes = [
        episode.with_columns(sampler_logprob=logprob, sampler_entropy=entropy)
        for episode, logprob, entropy in zip(
          episodes, found["logprob"], found["entropy"], strict=True
        )
      ]
    groups: list[Group] = [[episode] for episode in episodes]
    if any(map(self._has_reward, examples)):
      return groups
    assert self.plain.reward is not None
    return run.score(self.plain.reward, groups, len(groups))

  def check_examples(self, examples: Sequence[Example]) -> None:
    """Raises a `UserError` for the first row that cannot be replayed."""
    rewarded, usable = self._has_reward(examples[0]), False
    if not rewarded:
      self._check_can_grade(examples[0])
    needs_answer = not rewarded and getattr(self.plain.reward, "needs_answer", False)
    for example in examples:
      turns = sum(own for own, _ in self._parts(example))
      if self._has_reward(example) != rewarded:
        raise UserError(
          f"Of {examples[0].id} and {example.id}, only one has the column {self._reward_name!r}. "
          "Give every row a reward, or none, so that reward.name grades them all."
        )
      if needs_answer and example.answer is None:
        raise UserError(
          f"{example.id} has neither a reward nor a gold answer to grade its response by. Set "
          "logged.reward_field or data.answer_field."
        )
      usable |= not rewarded or self._rewards(example, turns) is not None
    if not usable:
      raise UserError(f"The column {self._reward_name!r} is blank in every row. Fill it in.")

  def _check_can_grade(self, example: Example) -> None:
    if self.reward_field or getattr(self.plain.reward, "name", None) == "none":
      raise UserError(
        f"{example.id} has no column {self._reward_name!r}. Set logged.reward_field to one of: "
        f"{', '.join(example.fields)}. Or leave it empty, and name a reward.name to grade with."
      )

  def _episode(self, example: Example, run: Handle) -> Episode:
    parts, limit = self._parts(example), self.plain.sampling.max_new_tokens
    was_cut = _number(example.fields.get("truncated")) == 1  # As in a run's samples.jsonl.
    tokens: list[int] = []
    chosen: list[bool] = []
    ends = []
    for number, ((own, _), ids) in enumerate(zip(parts, self._ids(example, parts), strict=True), 1):
      if was_cut and number == len(parts) and len(ids) > 1:
        ids = ids[:-1]
      tokens += ids
      chosen += [own] * len(ids)
      ends += [len(tokens) - 1] * own
    if len(tokens) > limit and not self._warned:
      self._warned = True
      logging.warning(
        "The response of %s has %d tokens. It and any others are cut at rollout.max_new_tokens "
        "(%d), and keep their rewards. The metric `truncated` counts them.",
        *(example.id, len(tokens), limit),
      )
    mask = np.array(chosen[:limit])
    starts = np.diff(mask.astype(int), prepend=1) > 0
    return Episode(
      example,
      self.encode(example),
      np.array(tokens[:limit], np.int32),
      mask,
      np.cumsum(starts, dtype=np.int32),
      text=parts[-1][1],
      truncated=was_cut or len(tokens) > limit,
      version=run.version,
      off_policy=True,
      score=self._score(example, ends, mask),
    )

  def _ids(self, example: Example, parts: Sequence[tuple[bool, str]]) -> Iterator[tuple[int, ...]]:
    """The chat template shapes the first turn, and the later ones end with the same token."""
    tokenizer = self.encode.tokenizer
    yield (first := self.encode.response(example, parts[0][1]))
    for (_, before), (own, text) in itertools.pairwise(parts):
      if own:
        yield tokenizer.encode_response(before, text)[:-1] + first[-1:]
      else:
        yield tokenizer.encode(text)

  def _score(self, example: Example, ends: Sequence[int], chosen: np.ndarray) -> Score:
    """Each turn's reward lies on its last token, and that of a cut turn on the last one kept."""
    rewards = self._rewards(example, len(ends))
    if rewards is None:
      return Score(None, error=f"{example.id} has no {self._reward_name!r}.")
    total, last = math.fsum(rewards), np.flatnonzero(chosen)[-1]
    if len(rewards) == 1:
      return Score(total)
    per_token = np.zeros(len(chosen), np.float32)
    np.add.at(per_token, np.minimum(ends, last), rewards)
    per_token[last] -= total  # Whoever reads these adds the total there.
    return Score(total, per_token=per_token)

  def _parts(self, example: Example) -> list[tuple[bool, str]]:
    """Returns the texts up to the policy's last, each with whether the policy wrote it."""
    names = [self.response_field] if self.response_field else _RESPONSE_FIELDS
    found = (get(example.fields, name) for name in names)
    response = next((value for value in found if value is not None), None)
    if response is None:
      raise UserError(
        f"{example.id} has no {' or '.join(map(repr, names))}. Fill it in, or set "
        f"logged.response_field to one of: {', '.join(example.fields)}."
      )
    if type(response) in (str, int):
      response = [{"role": "assistant", "content": str(response)}]
    messages = response if isinstance(response, list) else []
    parts = [(get(m, "role") == "assistant", get(m, "content")) for m in messages]
    if not (parts and parts[0][0] and all(_is_text(text) for _, text in parts)):
      raise UserError(
        f"{example.id}: the response is {reprlib.repr(response)}. It must be valid text, or "
        "messages with `role` and `content` of which the first is the assistant's."
      )
    while not parts[-1][0]:
      parts.pop()
    return parts

  def _rewards(self, example: Example, turns: int) -> list[float] | None:
    value = get(example.fields, self._reward_name)
    if is_blank(value):
      return None
    rewards = [_number(x) for x in (value if isinstance(value, list) else [value])]
    if len(rewards) not in (1, turns) or not all(abs(x) < 1e38 for x in rewards):
      raise UserError(
        f"{example.id}: the reward {self._reward_name!r} is {reprlib.repr(value)}. It must be a "
        f"finite number, true or false, or a list with one for each of the {turns} turn(s)."
      )
    return rewards

  @property
  def _reward_name(self) -> str:
    return self.reward_field or "reward"

  def _has_reward(self, example: Example) -> bool:
    return get(example.fields, self._reward_name, _ABSENT) is not _ABSENT


@declares(grades_itself=True)
def logged(
  collect: Collector,
  *,
  config: ConfigDict | None = None,
  response_field: str = "",
  reward_field: str = "",
  logprobs: bool = True,
) -> Collector:
  """Replays each row's response as an off-policy episode, with the row's reward.

  Args:
    collect: The plain collector, for its prompt wording, token limit and reward.
    config: The run's.
    response_field: The column of responses: text, or messages in which other roles than the
      assistant's are observations. By default `response` or `completion`. Dots reach nested fields.
    reward_field: The column of rewards. By default `reward`, and without that `reward.name` grades.
    logprobs: Whether a pass of the policy supplies the sampler's columns, as if it had written the
      responses. Policy-gradient objectives need them.
  """
  if not (isinstance(collect, GroupCollector) and isinstance(collect.encode, PromptEncoder)):
    raise ValueError("logged takes the place of the sampler, so name it first in the list.")
  if collect.sampling.keep_hidden or (config and config.trust_region.criterion):
    raise ValueError(
      "A trust region needs the sampler's distribution, which logged rows lack. Unset "
      "trust_region.criterion."
    )
  if config and not logprobs and _reads_logprobs(config):
    raise ValueError("This method reads the sampler's log-probs. Set logged.logprobs=True.")
  return _Replay(collect, collect.encode, response_field, reward_field, logprobs)


def _reads_logprobs(config: ConfigDict) -> bool:
  penalty = config.get(config.advantage.name, {}).get("kl_coefficient")
  return config.objective.name == "policy" or bool(penalty)


def _number(value: Any) -> float:
  """Returns NaN for what is none. A table's cells come as text."""
  try:
    return float(_TRUTH.get(value.strip().lower(), value) if isinstance(value, str) else value)
  except (TypeError, ValueError, OverflowError):
    return math.nan


def _is_text(value: Any) -> bool:
  """JSON can hold half of a surrogate pair, which no tokenizer reads."""
  return isinstance(value, str) and value.encode(errors="replace").decode() == value
