"""Rewards a dialogue's turns by their Shapley information gain, and compares them by the token."""

import dataclasses
import math
import statistics
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from rl_lm import hosts
from rl_lm.errors import UserError
from rl_lm.recipes.promed.cases import Case
from rl_lm.recipes.promed.checking import JudgedCheck, SimilarityCheck
from rl_lm.recipes.promed.dialogue import Dialogue, Turn
from rl_lm.recipes.promed.knowledge import Check, FactTracker, Knowledge
from rl_lm.recipes.promed.models import frozen_model, names_a_model
from rl_lm.recipes.promed.weights import WEIGHTS
from rl_lm.recipes.teachers import check_ready
from rl_lm.types import Episode, Group, Outcome, Score


@dataclasses.dataclass(kw_only=True)
class InformationGain:
  """Gives question t the reward f + SIG_t (alpha + beta ok), and the answer f + gamma ok.

  f is the turn's form, ok whether the answer is right, and SIG_t the weight of the facts that the
  reply made known. The total is 4 ok + mean f + 2 coverage, and `per_token` has what each token
  gets beyond it. A case without fact weights, as in an evaluation, is worth ok alone.

  Attributes:
    to_go: Whether a turn also gets what the later turns earn, but for their f. This is ours.
    summary_tokens: The longest summary by the section `fact_checker`. At 0 it reads the replies.
    threshold: Its chance of Yes above which a fact is known.
    encoder: The sentence encoder that takes its place if it names no model.
    similarity: The cosine above which a fact is then known.
  """

  config: ConfigDict
  alpha: float = 2.0
  beta: float = 1.0
  gamma: float = 3.0
  to_go: bool = False
  summary_tokens: int = 256
  threshold: float = 0.5
  encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
  similarity: float = 0.6
  needs_answer = True

  def __post_init__(self) -> None:
    for name in ("alpha", "beta", "gamma", "summary_tokens", "threshold", "similarity"):
      limit = 1 if name in ("threshold", "similarity") else math.inf
      if not 0 <= (value := getattr(self, name)) < limit:
        raise UserError(f"information_gain.{name} is {value}, but must be from 0 to below {limit}.")
    if (name := self.config.advantage.name) in ("gae", "reinforce_pp", "token_rewards"):
      raise UserError(
        f"advantage.name={name} would add up a turn's reward once for each of its tokens. With "
        "information_gain, use token_baseline, or one such as grpo that reads only the total."
      )
    self._dialogue, self._judge = Dialogue.of(self.config), None
    self._check: Check = SimilarityCheck(self.encoder, self.similarity)
    if names_a_model(self.config, "fact_checker"):
      methods = ["probabilities", *["generate"] * bool(self.summary_tokens)]
      self._judge = frozen_model(self.config, "fact_checker", *methods)
      self._check = JudgedCheck(self._judge, self.summary_tokens, self.threshold)
    self.tracker = FactTracker(self._check, self._dialogue)
    self.concurrent = getattr(self._judge, "concurrent", False)
    self.needs_timeout = getattr(self._judge, "needs_timeout", self._judge is not None)
    self._is_ready = False

  def check_ready(self) -> None:
    """Raises a `UserError` if training would find the checker's server or files missing."""
    if self._is_ready or "weigh_facts" not in self.config.rollout.collector:
      return
    self._is_ready = True
    check_ready(self._judge)
    if isinstance(self._check, SimilarityCheck) and self._check.encoder and hosts.is_first():
      print(f"fact_checker names no model, so facts are matched by {self.encoder}'s cosines.")

  def __call__(self, episodes: Group) -> list[Score]:
    return list(map(self._score, episodes, self._histories(episodes)))

  def _histories(self, episodes: Group) -> list[list[Knowledge]]:
    """Returns what each doctor knew before each turn. The dialogues advance side by side."""
    histories: list[list[Knowledge]] = [[] for _ in episodes]
    weighed = [i for i, episode in enumerate(episodes) if WEIGHTS in episode.example.fields]
    replies = [[m for m in episode.messages if m["role"] != "assistant"] for episode in episodes]
    states = self.tracker.at_start([Case.of(episodes[i].example) for i in weighed])
    while weighed:
      for i, state in zip(weighed, states, strict=True):
        histories[i].append(state)
      weighed = [i for i in weighed if len(histories[i]) <= len(replies[i])]
      states = self.tracker.after(
        [histories[i][-1] for i in weighed], [replies[i][len(histories[i]) - 1] for i in weighed]
      )
    return histories

  def _score(self, episode: Episode, history: Sequence[Knowledge]) -> Score:
    causes = [f"The patient failed: {m['failed']}" for m in episode.messages if m.get("failed")]
    if causes := causes or [state.failure for state in history if state.failure]:
      return Score(None, error=causes[0])
    texts = [m["content"] for m in episode.messages if m["role"] == "assistant"] or [episode.text]
    turns = list(map(self._dialogue.read, texts))
    outcome = _outcome(turns[-1], episode.example.answer)
    ok, form = float(outcome == Outcome.CORRECT), statistics.fmean(turn.form for turn in turns)
    parts = {"form": form, "questions": float(sum(not turn.answers for turn in turns))}
    if not history:
      return Score(ok, parts, outcome)
    coverage = [state.coverage(episode.example.fields[WEIGHTS]) for state in history]
    gains = np.diff(coverage)
    # The last turn has no reply, so if it is a question it gains nothing.
    earned = np.append(gains * (self.alpha + self.beta * ok), self.gamma * ok)
    rewards = (np.cumsum(earned[::-1])[::-1] if self.to_go else earned) + [
      turn.form for turn in turns
    ]
    total = 4 * ok + form + 2 * coverage[-1]
    parts |= {"gain": gains.sum(), "coverage": coverage[-1], "telling_replies": (gains > 0).sum()}
    return Score(total, parts, outcome, (rewards[episode.turns] - total) * episode.chosen)


def token_baseline(groups: Sequence[Group]) -> list[list[np.ndarray]]:
  """An advantage: a token's reward, less the mean over all the policy's tokens in its group.

  A token's reward is the total plus `per_token`. Nothing is scaled, or summed over later tokens.
  """
  return [_centred(group) for group in groups]


def _centred(group: Group) -> list[np.ndarray]:
  masks = [episode.chosen & (episode.score.total is not None) for episode in group]
  rewards = list(map(_token_rewards, group))
  trained = np.concatenate([x[mask] for x, mask in zip(rewards, masks, strict=True)])
  # Equal rewards must give exactly 0, and not what rounding leaves of them.
  if not trained.size or np.ptp(trained) < 1e-6:
    return [np.zeros(len(x)) for x in rewards]
  return [(x - trained.mean()) * mask for x, mask in zip(rewards, masks, strict=True)]


def _token_rewards(episode: Episode) -> np.ndarray:
  if (score := episode.score).total is None:
    return np.zeros(len(episode.tokens))
  if score.per_token is None:
    raise UserError(
      "token_baseline needs a reward for each token, which information_gain gives only with "
      "weigh_facts in rollout.collector. To train on the outcome alone, set advantage.name=grpo."
    )
  return score.total + score.per_token.astype(float)


def _outcome(last: Turn, gold: str | None) -> Outcome:
  if last.choice is None:
    return Outcome.MALFORMED
  return Outcome.CORRECT if last.choice == gold else Outcome.WRONG
