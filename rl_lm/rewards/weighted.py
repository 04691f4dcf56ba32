"""Builds the run's reward, a weighted sum, from names and functions."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeAlias

from rl_lm import user_code
from rl_lm.errors import UserError, choose
from rl_lm.rewards import outcomes
from rl_lm.rewards.checkers import CHECKERS, Checker
from rl_lm.rewards.containment import Contained
from rl_lm.rewards.functions import RETURNED_NONE, as_reward
from rl_lm.rewards.maths import is_whole_gold
from rl_lm.rewards.timeouts import Overdue, call_within, in_background
from rl_lm.types import Episode, Example, Group, Score

_Source: TypeAlias = str | Callable[..., Any]
RewardSpec: TypeAlias = _Source | Sequence[_Source | tuple[_Source, float]]

OUTCOME_REWARDS = ("math", "binary", "ternary")


class _Term(NamedTuple):
  name: str
  weight: float
  reward: Contained
  is_shaping: bool  # Whether it has no say in what is right.


@dataclasses.dataclass(frozen=True)
class WeightedReward:
  """A `Reward` that adds up its terms. If one fails on an episode, the episode has no total.

  Attributes:
    terms: Each component's name, weight and function.
    needs_answer: Whether a component reads `Example.answer`.
    functions: The components as they were given, so that any state of theirs can be saved.
    allow_none: Whether a term that returns None for a whole group is left out of its sum.
  """

  terms: Sequence[_Term]
  needs_answer: bool
  functions: Sequence[Callable[..., Any]]
  allow_none: bool = False

  @property
  def name(self) -> str:
    """The components and their weights, such as `math, 0.2*brevity`."""
    return ", ".join(t.name if t.weight == 1 else f"{t.weight:g}*{t.name}" for t in self.terms)

  def __call__(self, episodes: Group) -> list[Score]:
    return self.begin(episodes)()

  def begin(self, episodes: Group) -> Callable[[], list[Score]]:
    """Starts on a group. Terms that are `concurrent` go on until the result is called."""
    begun = [
      in_background(functools.partial(term.reward, episodes))
      if getattr(function, "concurrent", False)
      else term.reward(episodes)
      for term, function in zip(self.terms, self.functions, strict=True)
    ]
    return lambda: self._sum(episodes, [s.result() if isinstance(s, Future) else s for s in begun])

  def _sum(self, episodes: Group, by_term: Sequence[Sequence[Score]]) -> list[Score]:
    results = list(zip(self.terms, by_term, strict=True))
    if self.allow_none:
      # Only for a whole group, whose advantages this cannot tilt.
      results = [r for r in results if not all(s is RETURNED_NONE for s in r[1])] or results
    return [
      self._add(episode, [(term, scores[place]) for term, scores in results])
      for place, episode in enumerate(episodes)
    ]

  def is_readable(self, gold: str) -> bool:
    """Only to a maths checker is `null` or an odd brace a fault. Quick enough for every row."""
    return not self._grades_maths or is_whole_gold(gold)

  @functools.cached_property
  def _grades_maths(self) -> bool:
    checks = [f.check for f in self.functions if isinstance(f, outcomes.OutcomeReward)]
    return CHECKERS["math"] in checks or CHECKERS["integer"] in checks

  def check_examples(self, examples: Sequence[Example]) -> None:
    """Shows a data set to each term that has a method of this name."""
    for function in self.functions:
      if hasattr(function, "check_examples"):
        function.check_examples(examples)

  def check_gold(self, examples: Sequence[Example]) -> None:
    """Tries the built-in terms on a data set's first gold answers, before any time is spent.

    A term that has a method `check_ready`, as one that needs a server, is asked that instead.
    """
    self.check_examples(examples)
    for (name, _, reward, _), function in zip(self.terms, self.functions, strict=True):
      if hasattr(function, "check_ready"):
        function.check_ready()
      elif isinstance(function, outcomes.OutcomeReward):
        try:
          call_within(reward.timeout, functools.partial(function.check_gold, examples[:8]), name)
        except UserError:
          raise
        except (Exception, Overdue):
          continue  # The user's checker may dislike the made-up answer. Real ones will tell.

  def _add(self, episode: Episode, scores: Sequence[tuple[_Term, Score]]) -> Score:
    total, parts, per_token = 0.0, {}, None
    names = {term.name for term in self.terms}
    for (name, weight, *_), score in scores:
      if score.total is None:
        return Score(None, error=f"Reward {name} failed on {episode.example.id}: {score.error}")
      total += weight * score.total
      parts[name] = score.total
      for key, value in score.parts.items():
        parts[f"{name}/{key}" if key in parts or key in names else key] = value
      if score.per_token is not None:
        per_token = weight * score.per_token + (0 if per_token is None else per_token)
    outcome = next((score.outcome for _, score in scores if score.outcome), None)
    merits = [term.weight * parts[term.name] for term, _ in scores if not term.is_shaping]
    unshaped = sum(merits) if 0 < len(merits) < len(scores) else None
    return Score(total, parts, outcome, per_token, unshaped=unshaped)


def make_reward(
  spec: RewardSpec,
  *,
  error_penalty: float = 1.0,
  answer_format: str = "free",
  checker: str | Checker = "math",
  timeout: float = 0.0,
  allow_none: bool = False,
  stop_on_hangs: bool = True,
  find: Callable[[str], Callable[..., Any]] | None = None,
) -> WeightedReward:
  """Returns the reward that `spec` describes.

  Args:
    spec: A name, a function, text such as `math, 0.2*my.py:brevity`, or a list of names,
      functions and (name or function, weight) pairs. A name is `math`, `binary`, `ternary`,
      `module:function` or `file.py:function`.
    error_penalty: What a wrong answer costs under `ternary`.
    answer_format: Where `binary` and `ternary` find the answer: `free` or `tags`.
    checker: How they compare it: a key of `CHECKERS`, or your own.
    timeout: Seconds for one call of your own code, or 0 for no limit.
    allow_none: Whether None from a term, for a whole group, means that the term does not apply.
    stop_on_hangs: Whether to raise once a term has hung on several groups in a row.
    find: Returns the function for any name but the three above.
  """
  if not 0 <= error_penalty < math.inf:
    raise UserError(
      f"reward.error_penalty is {error_penalty}. Give a finite number from 0 up; it is subtracted."
    )
  read = choose("reward.answer_format", answer_format, outcomes.ANSWER_FORMATS)
  check = checker if callable(checker) else user_code.resolve("reward.checker", checker, CHECKERS)
  built_in = {
    "math": outcomes.OutcomeReward(outcomes.BINARY_VALUES, outcomes.read_free, CHECKERS["math"]),
    "binary": outcomes.OutcomeReward(outcomes.BINARY_VALUES, read, check),
    "ternary": outcomes.OutcomeReward(
      outcomes.ternary_values(error_penalty), read, check, truncated_is_malformed=True
    ),
  }
  terms: list[_Term] = []
  functions = []
  for source, weight in _weighted_sources(spec):
    function = source if callable(source) else built_in.get(source) or (find or _find)(source)
    name = _name(source)
    if any(term.name == name for term in terms):
      name = f"{name}_{len(terms) + 1}"
    if not isinstance(weight, numbers.Real) or not math.isfinite(weight):
      raise UserError(f"reward.name: the weight of {name} is {weight!r}. Give a finite number.")
    # The built-in checkers count processor time, so that a busy machine changes no grade.
    ours = isinstance(function, outcomes.OutcomeReward) and function.check in CHECKERS.values()
    limit = timeout if getattr(function, "needs_timeout", not ours) else 0
    contained = Contained(as_reward(function, name), name, limit, stop_on_hangs)
    terms.append(_Term(name, float(weight), contained, getattr(function, "is_shaping", False)))
    functions.append(function)
  if not terms:
    raise UserError(f"reward.name is empty. Choose from {', '.join(built_in)}, or name your own.")
  used = {name for name, function in built_in.items() if any(f is function for f in functions)}
  if used == {"math"} and (answer_format, checker) != ("free", "math"):
    raise UserError(
      "The reward math ignores reward.checker and reward.answer_format. Set reward.name=binary."
    )
  needs_answer = any(getattr(function, "needs_answer", False) for function in functions)
  return WeightedReward(tuple(terms), needs_answer, tuple(functions), allow_none)


def _find(name: str) -> Callable[..., Any]:
  return user_code.resolve("reward.name", name, {}, others=OUTCOME_REWARDS)


def _weighted_sources(spec: Any) -> Iterator[tuple[_Source, Any]]:
  for item in spec if isinstance(spec, list | tuple) else [spec]:
    match item:
      case str():
        yield from (_parse_term(text) for text in item.split(",") if text.strip())
      case [source, weight] if isinstance(source, str) or callable(source):
        yield source, weight
      case _ if callable(item):
        yield item, 1.0
      case _:
        raise UserError(
          f"reward.name: {item!r} is not a reward. Give a name, a function, or a list of those"
          " or of (reward, weight) pairs."
        )


def _parse_term(text: str) -> tuple[str, float]:
  weight, star, name = text.rpartition("*")
  try:
    return name.strip(), float(weight) if star else 1.0
  except ValueError:
    raise UserError(
      f"reward.name: cannot read {text.strip()!r}. Put the weight first, as in 0.2*math."
    ) from None


def _name(source: _Source) -> str:
  if isinstance(source, str):
    return source.rpartition(":")[2]
  source = getattr(source, "func", source)  # Looks inside functools.partial.
  return getattr(source, "__name__", type(source).__name__).strip("<>")
