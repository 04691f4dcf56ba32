"""Offline selection: drops prompts that are always or never solved, and balances the classes."""

import collections
import dataclasses
import hashlib
import math
from collections.abc import Sequence

import numpy as np
from absl import logging

from rl_lm import hosts
from rl_lm.checkpoints import files
from rl_lm.errors import UserError
from rl_lm.options import check_at_least
from rl_lm.recipes.parts import parts_of, read_or_make
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.seeds import Stream
from rl_lm.training.failures import describe_failures, mostly_failed
from rl_lm.training.job import Job
from rl_lm.types import Example, Group

PART_SIZE = 256
_FOLDER, _RESULT = "selection", "selection/kept.json"


@dataclasses.dataclass(frozen=True)
class Selection:
  """Has the options of the recipe `taosr_agrl`, which describes them."""

  samples: int
  prompts: int
  keep_unsolved: bool
  balance: float

  def __post_init__(self) -> None:
    if self.samples < 0 or self.samples == 1:
      raise UserError(f"taosr_agrl.offline_samples is {self.samples}, but must be 0, or from 2 up.")
    check_at_least(0, "taosr_agrl", offline_prompts=self.prompts)
    if self.balance and not 1 <= self.balance < math.inf:
      raise UserError(f"taosr_agrl.balance is {self.balance}, but must be 0, or from 1 up.")

  def make(self, job: Job, examples: Sequence[Example]) -> None:
    """Chooses among the examples, and saves the choice. The run must hold the starting policy."""
    tried: Sequence[int] = range(len(examples))
    if self.samples and 0 < self.prompts < len(examples):
      random = np.random.default_rng((job.run.seed, Stream.SELECTION, 1))
      tried = sorted(random.choice(len(examples), self.prompts, replace=False).tolist())
    kinds = self._kinds(job, examples, tried) if self.samples else ["not sampled"] * len(tried)
    unwanted = {"always solved"} | (set() if self.keep_unsolved else {"never solved"})
    classes: dict[str, list[int]] = {}
    for place, kind in zip(tried, kinds, strict=True):
      classes.setdefault(str(examples[place].answer), []).extend([place] * (kind not in unwanted))
    kept = balanced(classes, self.balance, job.run.seed)
    places = sorted(place for own in kept.values() for place in own)
    untried = collections.Counter({"not tried": len(examples) - len(tried)})
    counts = dict(sorted((collections.Counter(kinds) + untried).items()))
    sizes = {grade: {"filtered": len(classes[grade]), "kept": len(kept[grade])} for grade in kept}
    text = (
      f"Selection kept {len(places)} of {len(examples)} prompts "
      f"({', '.join(f'{count} {kind}' for kind, count in counts.items())}). By grade: "
      + ", ".join(f"{grade}: {len(own)} of {len(classes[grade])}" for grade, own in kept.items())
    )
    advice = "set taosr_agrl.keep_unsolved=true, or set taosr_agrl.offline_samples=0"
    if not places:
      raise UserError(f"{text}. Lengthen the warm start (supervised.steps), {advice}.")
    files.write_json(
      job.workdir.path / _RESULT, {"prompts": counts, "grades": sizes, "places": places}
    )
    if hosts.is_first():
      print(f"{text}.")
      if len(places) < job.config.rollout.prompts_per_step or not all(kept.values()):
        logging.warning(
          "Selection left a grade with no prompt, or fewer prompts than a step takes. To keep "
          "more, raise taosr_agrl.balance, %s.",
          advice,
        )

  def _kinds(self, job: Job, examples: Sequence[Example], tried: Sequence[int]) -> list[str]:
    """Saves them part by part, so that a stopped run goes on where it was."""
    seams = job.method.collector, *job.method.stateful
    own = next(seam for seam in seams if isinstance(seam, GroupCollector))
    sampling = dataclasses.replace(own.sampling, keep_hidden=False)
    collect = dataclasses.replace(
      own, sampling=sampling, group_size=self.samples, stream=Stream.SELECTION
    )
    # All but the warm start may still change, and then the saved parts do not apply.
    settings = job.config.to_dict() | {"taosr_agrl": self.samples}

    def sample(number: int, part: Sequence[Example]) -> dict[str, list[str]]:
      if mostly_failed(groups := collect(part, job.run.at_step(number))):
        raise UserError(f"In the offline filter, {describe_failures(groups)}")
      found = [_kind(group, job.config.eval.correct_at) for group in groups]
      return {"ids": [example.id for example in part], "kinds": found}

    kinds: list[str] = []
    for number, places in parts_of("selection", tried, PART_SIZE):
      part = [examples[place] for place in places]
      key = hashlib.sha256(ascii((settings, part)).encode()).hexdigest()[:16]
      path = job.workdir.path / _FOLDER / f"part-{number}-{key}.json"
      kinds += read_or_make(path, sample, number, part)["kinds"]
    return kinds


def selected(job: Job) -> list[int]:
  """Returns the places of the examples that `Selection.make` chose."""
  if not files.exists(path := job.workdir.path / _RESULT):
    raise UserError(f"{path} is gone, and lists the run's prompts. Restore it, or start anew.")
  return files.read_json(path)["places"]


def balanced(classes: dict[str, list[int]], ratio: float, seed: int) -> dict[str, list[int]]:
  """Undersamples each class to `ratio` times the rarest that has any member. At 0 all stay."""
  rarest = min(filter(None, map(len, classes.values())), default=0)
  most, random = int(ratio * rarest) or None, np.random.default_rng((seed, Stream.SELECTION))
  return {name: random.permutation(classes[name])[:most].tolist() for name in sorted(classes)}


def _kind(group: Group, correct_at: float) -> str:
  grades = {e.score.is_correct(correct_at) for e in group if e.score.total is not None}
  if len(grades) != 1:
    return "mixed" if grades else "not scored"
  return "always solved" if True in grades else "never solved"
