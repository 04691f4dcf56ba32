"""Calls a reward function, native or written for TRL, and checks what it returns."""

import collections
import copy
import dataclasses
import inspect
import reprlib
import statistics
import types
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

import numpy as np

from rl_lm.errors import UserError
from rl_lm.rewards.awaiting import wait_for
from rl_lm.types import Episode, Group, Outcome, Reward, Score

_LARGEST = float(np.finfo(np.float32).max)

RETURNED_NONE = Score(
  None,
  error="It returned None. If that means that one of several rewards does not apply to this "
  "prompt, as in TRL, set reward.allow_none=true.",
)


def as_reward(function: Callable[..., Any], name: str) -> Reward:
  """Returns a `Reward` in which a bad value becomes a `Score` with no total. It may raise."""
  parameters = inspect.signature(function).parameters
  named = {n: p for n, p in parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
  required = [n for n, p in named.items() if p.default is p.empty]
  takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
  native = required == ["episodes"]
  if not (native or takes_any or {"completions", "completion_ids"} & named.keys()):
    raise UserError(
      f"reward.name: {name} takes ({', '.join(parameters)}). Write it as"
      " `def reward(completions, **kwargs)` or `def reward(episodes)`, returning a list."
    )

  def call(episodes: Group, logs: _Logs) -> Any:
    if native:
      return function(episodes)
    keywords = _trl_keywords(episodes, logs)
    if missing := [n for n in required if n not in keywords]:
      raise UserError(
        f"It needs {missing[0]!r}, which is not a column of the data. Use one of:"
        f" {', '.join(keywords)}."
      )
    return function(**{k: v for k, v in keywords.items() if takes_any or k in named})

  def reward(episodes: Group) -> list[Score]:
    result = call(episodes, logs := _Logs())
    if inspect.isawaitable(result):
      result = wait_for(result, "rewards")
    values = _one_each(result, len(episodes))
    return [_checked(v, episodes[i], logs.parts(i)) for i, v in enumerate(values)]

  return reward


class _Logs:
  """Stands in for TRL's `log_metric` and `log_extra`. Their numbers become parts of the scores."""

  def __init__(self) -> None:
    self._metrics: dict[str, list[float]] = collections.defaultdict(list)
    self._columns: dict[str, list[Any]] = collections.defaultdict(list)

  def log_metric(self, name: str, value: float) -> None:
    if (number := _finite(value)) is not None:
      self._metrics[name].append(number)

  def log_extra(self, column: str, values: Iterable[Any]) -> None:
    self._columns[column].extend(values)

  def parts(self, index: int) -> dict[str, Any]:
    means = {name: statistics.fmean(values) for name, values in self._metrics.items()}
    return means | {name: v[index] for name, v in self._columns.items() if index < len(v)}


def _trl_keywords(episodes: Group, logs: _Logs) -> dict[str, Any]:
  examples = [episode.example for episode in episodes]
  names = dict.fromkeys(name for example in examples for name in example.fields)
  columns = {
    name: [example.fields.get(name) for example in examples]
    for name in names
    if name not in ("prompt", "completion")
  }
  if any(example.answer is not None for example in examples):
    columns.setdefault("answer", [example.answer for example in examples])
  if any(episode.messages for episode in episodes):
    columns.setdefault("conversations", [list(map(dict, e.messages)) for e in episodes])
  return columns | {
    # Copied, since judges often append the completion to the messages they are given.
    "prompts": [
      e.prompt if isinstance(e.prompt, str) else [copy.deepcopy(dict(m)) for m in e.prompt]
      for e in examples
    ],
    "completions": [
      e.text if isinstance(e.example.prompt, str) else [{"role": "assistant", "content": e.text}]
      for e in episodes
    ],
    "completion_ids": [episode.tokens.tolist() for episode in episodes],
    "trainer_state": types.SimpleNamespace(global_step=max(e.version for e in episodes)),
    "log_metric": logs.log_metric,
    "log_extra": logs.log_extra,
  }


def _one_each(result: Any, count: int) -> list[Any]:
  result = result.tolist() if hasattr(result, "tolist") else result
  if not isinstance(result, Iterable) or isinstance(result, str | bytes | Mapping | Set):
    raise UserError(f"It returned {reprlib.repr(result)}. Return a list, a number per completion.")
  values = list(result)
  if len(values) != count:
    raise UserError(f"It returned {len(values)} values for {count} completions. Return one each.")
  return values


def _finite(value: Any) -> float | None:
  """Returns a scalar of any numeric library as a float, if it is finite in float32."""
  if isinstance(value, str | bytes):
    return None
  try:
    number = float(value)
  except (TypeError, ValueError, OverflowError):
    return None
  return number if abs(number) <= _LARGEST else None


def _checked(value: Any, episode: Episode, logged: Mapping[str, Any]) -> Score:
  if value is None:
    return RETURNED_NONE
  score = value if isinstance(value, Score) else Score(value)
  total = _finite(score.total)
  if total is None:
    cause = f"It returned {reprlib.repr(score.total)}, which is not a finite number."
    return Score(None, error=score.error or cause)
  per_token = None if score.per_token is None else np.asarray(score.per_token, np.float32)
  if per_token is not None and (
    per_token.shape != episode.tokens.shape or not np.isfinite(per_token).all()
  ):
    return Score(None, error=f"per_token must hold {len(episode.tokens)} finite numbers.")
  parts = {k: n for k, v in {**logged, **score.parts}.items() if (n := _finite(v)) is not None}
  outcome = None if score.outcome is None else Outcome(score.outcome)
  return dataclasses.replace(score, total=total, parts=parts, outcome=outcome, per_token=per_token)
