"""RL with no gold answers: TTRL (arXiv 2504.16084) and EVOL-RL (arXiv 2509.15194).

Both take the commonest answer to a prompt for its label. See docs/evol_rl.md.
"""

import dataclasses
import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from absl import logging
from ml_collections import ConfigDict

from rl_lm import hosts
from rl_lm.config import default_config
from rl_lm.evaluation.voting import Vote, Voter
from rl_lm.options import check_within
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.embedders import Embedder
from rl_lm.rollout.seams import Collector, Handle
from rl_lm.types import Example, Group, Score

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_ROUNDING = 1e-6
_TOO_MANY_ALIKE = 8  # Even balanced yes-or-no prompts then all agree in under 1% of steps.


class Ttrl:
  """A collector that pays 1 for agreeing with the majority, and 0 otherwise.

  Args:
    collect: The default collector. Its group size is how many responses are trained on, and its
      reward only feeds the logs, where a row has a gold answer.
    votes: How many responses are sampled and vote. 0 means twice the group size.
    config: Says how answers are read and compared.
  """

  grades_itself = True

  def __init__(
    self, collect: Collector, *, votes: int = 0, config: ConfigDict | None = None
  ) -> None:
    if not isinstance(collect, GroupCollector):
      raise ValueError("The vote must come first, as in 'ttrl, dynamic_sampling'.")
    self._size, votes = collect.group_size, votes or 2 * collect.group_size
    if not 2 <= self._size <= votes:
      raise ValueError(
        f"rollout.group_size ({self._size}) must be at least 2, and votes ({votes}) at least as "
        "large, since a group is the first of the responses that vote."
      )
    self._sample = dataclasses.replace(collect, group_size=votes, reward=None)
    self._grade, config = collect.reward, config or default_config()
    self._voter, self._correct_at = Voter(config.reward), config.eval.correct_at
    if len(getattr(self._grade, "terms", ())) > 1:
      logging.warning("Only the vote is trained on. No term of reward.name changes an update.")

  def __call__(self, examples: Sequence[Example], run: Handle) -> list[Group]:
    sampled = self._sample(examples, run)
    votes, spread = hosts.on_first(lambda: self._count(sampled))
    scores, golds = self._scores(sampled, votes, run), self._gold_metrics(sampled, votes, run)
    groups: list[Group] = []
    for group, vote, own, gold in zip(sampled, votes, scores, golds, strict=True):
      first, *rest = (dataclasses.replace(group[i], score=own[i]) for i in range(self._size))
      groups.append([first.with_metrics(_vote_metrics(group, vote) | spread | gold), *rest])
    return groups

  def _scores(
    self, groups: Sequence[Group], votes: Sequence[Vote], run: Handle
  ) -> list[list[Score]]:
    return [[Score(float(agrees)) for agrees in vote.agrees] for vote in votes]

  def _count(self, groups: Sequence[Group]) -> tuple[list[Vote], dict[str, float]]:
    """Also lets the winners vote, since one answer to every prompt would win every vote."""
    votes = list(map(self._voter, groups))
    winners = [g[v.winner] for g, v in zip(groups, votes, strict=True) if v.winner is not None]
    labels = self._voter(winners).candidates
    _warn_if_void(votes, labels, len({episode.example.id for episode in winners}))
    return votes, {"vote/label_spread": labels / len(winners)} if winners else {}

  def _gold_metrics(
    self, groups: Sequence[Group], votes: Sequence[Vote], run: Handle
  ) -> list[dict[str, float]]:
    """The only reader of gold answers. No grade goes into a score, where other seams would look."""
    metrics: list[dict[str, float]] = [{} for _ in groups]
    known = [place for place, group in enumerate(groups) if group[0].example.answer is not None]
    if not (self._grade and known):
      return metrics
    graded = run.score(self._grade, [groups[place] for place in known], len(known))
    for place, group in zip(known, graded, strict=True):
      if any(episode.score.total is not None for episode in group):
        right, winner = [e.score.is_correct(self._correct_at) for e in group], votes[place].winner
        metrics[place] = {
          "gold/label_correct": float(winner is not None and right[winner]),
          "gold/pass@1": statistics.fmean(right),
          f"gold/pass@{len(right)}": float(any(right)),
        }
    return metrics


class EvolRl(Ttrl):
  """A collector that ranks the majority above the rest, and each side's responses by novelty.

  Args:
    collect: As for `Ttrl`, and likewise `votes` and `config`.
    embedder: An encoder's hub id or folder, `policy`, or `file.py:function`.
    mean_weight: The weight of the mean similarity. The highest similarity has the rest.
  """

  def __init__(
    self,
    collect: Collector,
    *,
    votes: int = 0,
    embedder: str | Callable[[list[str]], Any] = ENCODER,
    mean_weight: float = 0.5,
    config: ConfigDict | None = None,
  ) -> None:
    super().__init__(collect, votes=votes, config=config)
    check_within(0, 1, "evol_rl", mean_weight=mean_weight)
    self._mean_weight = mean_weight
    self._embed = Embedder("evol_rl.embedder", embedder, long_texts="average")
    apart = config and config.mesh.sampler.devices and config.rollout.max_staleness
    if self._embed.is_policy and apart:
      raise ValueError(
        "evol_rl.embedder=policy needs the learner's devices, which a sampler that works ahead on "
        "its own cannot use. Name an encoder, or set rollout.max_staleness=0."
      )

  def _scores(
    self, groups: Sequence[Group], votes: Sequence[Vote], run: Handle
  ) -> list[list[Score]]:
    texts = [
      [_after_thinking(episode.text) for episode in itertools.compress(group, vote.valid)]
      for group, vote in zip(groups, votes, strict=True)
    ]
    vectors = self._embed([text for own in texts for text in own], run)
    by_group = np.split(vectors, np.cumsum([len(own) for own in texts])[:-1])
    return [evol_scores(*pair, self._mean_weight) for pair in zip(votes, by_group, strict=True)]


def novelty(vectors: np.ndarray, agrees: np.ndarray, mean_weight: float = 0.5) -> np.ndarray:
  """Returns u = 1 - (w * mean similarity to its own side + (1 - w) * highest to any other).

  Args:
    vectors: Of length 1, for two or more valid responses, shape [N, D].
    agrees: Whether each is in the majority, shape [N].
    mean_weight: w.
  """
  others = ~np.eye(len(vectors), dtype=bool)
  similarity = np.clip(vectors @ vectors.T, 0, 1) * others
  peers = (agrees[:, None] == agrees) & others
  mean = (similarity * peers).sum(1) / np.maximum(peers.sum(1), 1)
  return 1 - (mean_weight * mean + (1 - mean_weight) * similarity.max(1))


def evol_scores(vote: Vote, vectors: np.ndarray, mean_weight: float = 0.5) -> list[Score]:
  """Spreads the majority over [0.5, 1] and the minority over [-1, -0.5]. The invalid get -1.

  `vectors` has a row for each valid response. Agreement alone decides what other seams call right.
  """
  scores = [Score(-1.0, unshaped=0.0)] * len(vote.valid)
  if len(valid := np.flatnonzero(vote.valid)) < 2:
    return scores
  agrees = np.array(vote.agrees)[valid]
  novel = novelty(vectors, agrees, mean_weight)
  for side, lowest in ((True, 0.5), (False, -1.0)):
    own = novel[agrees == side]
    for place, u, rank in zip(valid[agrees == side], own, _rescaled(own), strict=True):
      scores[place] = Score(float(lowest + 0.5 * rank), {"novelty": float(u)}, unshaped=float(side))
  return scores


def _rescaled(values: np.ndarray) -> np.ndarray:
  """Maps the least to 0 and the greatest to 1. One alone gets 1, and several equal ones 0.5."""
  if len(values) < 2:
    return np.ones_like(values)
  if np.ptp(values) < _ROUNDING:
    return np.full_like(values, 0.5)
  return (values - values.min()) / np.ptp(values)


def _after_thinking(text: str) -> str:
  return text.partition("</think>")[2].strip() or text


def _vote_metrics(group: Group, vote: Vote) -> dict[str, float]:
  return {
    "vote/valid": statistics.fmean(vote.valid),
    "vote/majority": statistics.fmean(vote.agrees),
    "vote/answers": vote.candidates,
    "vote/scattered": float(vote.is_scattered),
    "vote/tokens_per_prompt": sum(int(episode.chosen.sum()) for episode in group),
  }


def _warn_if_void(votes: Sequence[Vote], labels: int, prompts: int) -> None:
  """`prompts` counts the different ones that got a label, and `labels` the different labels."""
  if not labels:
    logging.warning(
      "No response has an answer to vote for, so this step's rewards teach nothing. See "
      "samples.jsonl, and check rollout.max_new_tokens, reward.answer_format and reward.checker."
    )
  elif 2 * sum(vote.is_scattered for vote in votes) > len(votes):
    logging.warning(
      "On most prompts no two answers agree, so the label is merely the first. See in "
      "samples.jsonl whether the prompts are too hard, or reward.checker compares whole responses."
    )
  elif labels == 1 and prompts >= _TOO_MANY_ALIKE:
    logging.warning(
      "%d different prompts all voted for one answer. If that goes on, the policy has collapsed: "
      "start again with a lower optimizer.learning_rate, or a stronger model.",
      prompts,
    )
