"""Gives each case the weights of its facts, when it is first drawn. The workdir keeps them."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import logging
from ml_collections import ConfigDict

from rl_lm import hosts
from rl_lm.checkpoints import files, sharing
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.errors import UserError
from rl_lm.recipes.parts import shared_out
from rl_lm.recipes.promed.cases import Case
from rl_lm.recipes.promed.models import frozen_model, identity
from rl_lm.recipes.promed.shapley import exact_shapley, sampled_shapley, softmax_weights
from rl_lm.recipes.teachers import check_ready
from rl_lm.rewards.judges import Failure
from rl_lm.rewards.judges.cache import fingerprint
from rl_lm.rollout.seams import Collector, Handle
from rl_lm.rollout.seeds import Stream
from rl_lm.types import Example, Group, Messages

WEIGHTS = "fact_weights"
_GIVEN = "shapley"
# A server gives the chance 0 to what is not among its likeliest tokens.
_LEAST_CHANCE = 1e-6
_MOST_EXACT = 16


@dataclasses.dataclass
class WeighFacts:
  """A collector's wrapper that adds the field `fact_weights`, softmax(phi / `temperature`).

  phi is the row's column `shapley`, or else the Shapley values of v(S) = ln P(answer | facts S)
  under the section `valuer`.

  Attributes:
    uniform: Whether all facts weigh the same, which is plain information gain.
    exact_facts: Up to so many, every subset is valued. Beyond, orderings are sampled.
    fewest_orderings: With the next two, as for `sampled_shapley`.
  """

  collect: Collector | None
  _: dataclasses.KW_ONLY
  config: ConfigDict
  workdir: Workdir | None = None
  temperature: float = 2.0
  uniform: bool = False
  exact_facts: int = 10
  fewest_orderings: int = 3
  most_orderings: int = 50
  tolerance: float = 0.01

  def __post_init__(self) -> None:
    for name, fine, wanted in (
      ("temperature", self.temperature > 0, "above 0"),
      ("exact_facts", 0 <= self.exact_facts <= _MOST_EXACT, f"from 0 to {_MOST_EXACT}"),
      ("fewest_orderings", 0 < self.fewest_orderings <= self.most_orderings, "from 1 to the most"),
      ("tolerance", self.tolerance >= 0, "at least 0"),
    ):
      if not fine:
        raise UserError(f"weigh_facts.{name} is {getattr(self, name)}, but must be {wanted}.")

  def check_examples(self, examples: Sequence[Example]) -> None:
    """Checks the rows' own values, and the valuer if any row needs it."""
    lacking = [place for place, example in enumerate(examples) if _given(example) is None]
    if lacking and not self.uniform:
      hosts.on_each(lambda: self._try_valuer([examples[place] for place in lacking[:4]]))

  def __call__(self, examples: Sequence[Example], run: Handle) -> Sequence[Group]:
    assert self.collect is not None
    return self.collect(self.weighed(examples), run)

  def weighed(self, examples: Sequence[Example]) -> list[Example]:
    """Returns the examples with their weights. Each host values its share."""
    keys = [self._key(example) for example in examples]
    values = sharing.first(lambda: list(map(self._known, examples, keys)))
    lacking = {key: e for key, e, x in zip(keys, examples, values, strict=True) if x is None}
    found: dict[str, list[float]] = {}
    for start in range(0, len(lacking), hosts.count()):
      found |= self._valued(list(lacking.items())[start : start + hosts.count()])
    weights = (
      softmax_weights(np.array(found.get(key, x), float), self.temperature).tolist()
      for key, x in zip(keys, values, strict=True)
    )
    return [dataclasses.replace(e, fields={**e.fields, WEIGHTS: next(weights)}) for e in examples]

  def _valued(self, cases: Sequence[tuple[str, Example]]) -> dict[str, list[float]]:
    """Has each host value one of them, and saves them."""
    found = shared_out(cases, lambda own: [self._record(example, key) for key, example in own])
    records = dict(zip(dict(cases), found, strict=True))
    for key, record in records.items() if self.workdir else ():
      files.write_json(self._path(key), record)
    return {key: record[_GIVEN] for key, record in records.items()}

  def _try_valuer(self, examples: Sequence[Example]) -> None:
    check_ready(self._valuer)
    for case in map(Case.of, examples):
      whole = _prompt(case, range(len(case.facts)))
      if not isinstance(found := self._valuer.probabilities([whole], [*case.options])[0], Failure):
        return
    raise UserError(f"The valuer failed on the first {len(examples)} cases: {found.cause}")

  @functools.cached_property
  def _valuer(self) -> Any:
    return frozen_model(self.config, "valuer", "probabilities")

  @functools.cached_property
  def _settings(self) -> list[Any]:
    sampling = self.exact_facts, self.fewest_orderings, self.most_orderings, self.tolerance
    return [*identity(self.config, "valuer"), self.config.seed, *sampling]

  def _key(self, example: Example) -> str:
    """Sums up all that the values depend on."""
    case = Case.of(example)
    about = case.facts, case.question, case.listed_options, example.answer, _given(example)
    return fingerprint([self._settings, about])[:24]

  def _path(self, key: str) -> Path:
    assert self.workdir is not None
    return self.workdir.path / "shapley" / f"{key}.json"

  def _known(self, example: Example, key: str) -> Sequence[float] | None:
    if self.uniform:
      return [0.0] * len(Case.of(example).facts)
    if (given := _given(example)) is None and self.workdir and self._path(key).exists():
      return files.read_json(self._path(key)).get(_GIVEN)
    return given

  def _record(self, example: Example, key: str) -> dict[str, Any]:
    case, causes = Case.of(example), list[str]()
    count, worth = len(case.facts), functools.partial(self._worth, example, causes)
    if count <= self.exact_facts:
      values = exact_shapley(count, worth)
    else:
      random = np.random.default_rng((self.config.seed, Stream.FACT_ORDERS, int(key, 16)))
      limits = self.fewest_orderings, self.most_orderings, self.tolerance
      values = sampled_shapley(count, worth, random, *limits)
    if causes:
      check_ready(self._valuer)  # An outage passes, so it stops the run. A refusal would recur.
      logging.warning(
        "On %s the valuer failed for %d sets of facts, which count as blind guesses: %s",
        *(example.id, len(causes), causes[0]),
      )
    about = {"example": example.id, "facts": case.facts, "failures": len(causes)}
    return about | {_GIVEN: values.tolist()}

  def _worth(
    self, example: Example, causes: list[str], subsets: Sequence[tuple[int, ...]]
  ) -> list[float]:
    case = Case.of(example)
    letters = list(case.options)
    prompts = [_prompt(case, subset) for subset in subsets]
    found = self._valuer.probabilities(prompts, letters)
    # The values are saved for good, so a passing failure gets a second try.
    if failed := [
      prompt for prompt, x in zip(prompts, found, strict=True) if isinstance(x, Failure)
    ]:
      again = iter(self._valuer.probabilities(failed, letters))
      found = [next(again) if isinstance(x, Failure) else x for x in found]
    causes += [x.cause for x in found if isinstance(x, Failure)]
    right = letters.index(str(example.answer))
    chances = (1 / len(letters) if isinstance(x, Failure) else x[right] for x in found)
    return [math.log(max(chance, _LEAST_CHANCE)) for chance in chances]


def _prompt(case: Case, subset: Sequence[int]) -> Messages:
  facts = "\n".join(case.facts[place] for place in subset)
  question = f"{case.question}\n{case.listed_options}"
  text = f"{facts}\n\n{question}\n\nReply with one option's letter alone, even if you must guess."
  return [{"role": "user", "content": text.strip()}]


def _given(example: Example) -> list[float] | None:
  count, values = len(Case.of(example).facts), example.fields.get(_GIVEN)
  if values is None:
    return None
  if not (
    isinstance(values, list | tuple)
    and len(values) == count
    and all(isinstance(x, numbers.Real) and math.isfinite(x) for x in values)
  ):
    raise UserError(
      f"{example.id}: `{_GIVEN}` must list a finite number for each of {count} facts."
    )
  return list(values)
