"""Scripted aids for small models: lessons in writing variants, and a teacher that can only add."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from rl_lm.config import options_of
from rl_lm.errors import UserError
from rl_lm.options import check_within
from rl_lm.recipes.heapa.options import PROBLEM, VARIANT_OPENING, VARIANT_PROMPT
from rl_lm.recipes.heapa.variants import problem_of, without_wording
from rl_lm.recipes.rlvr import rlvr
from rl_lm.rewards.judges import Judge, Prompt, Reply, make_judge
from rl_lm.rollout.seams import declares
from rl_lm.rollout.seeds import Stream
from rl_lm.training.job import Job
from rl_lm.types import Example

SCRIPTED_SUMS = "scripted_sums"
_DIGIT = re.compile("[0-9]")


@declares(warm_start_keys=("teach_variants.", "heapa.variant_prompt", "heapa.variant_opening"))
def teach_variants(job: Job, *, lessons: float = 0.0) -> dict[str, Any]:
  """Trains as `rlvr` does, with a warm start that also shows the policy how to write variants.

  Args:
    job: The run.
    lessons: How many scripted rewritings join each demonstration, on average.
  """
  config, options = job.config, options_of(job.config, "heapa")
  if not lessons:
    return rlvr(job)
  check_within(0, 1000, "teach_variants", lessons=lessons)
  if not config.supervised.steps or config.reward.answer_format == "tags":
    raise UserError("teach_variants.lessons needs supervised.steps, and reward.answer_format=free.")
  if not (numbered := [e for e in job.demonstrations if _DIGIT.search(problem_of(e))]):
    raise UserError(
      "teach_variants.lessons changes numbers, but the warm start's prompts have none."
    )
  prompt = options.get("variant_prompt", VARIANT_PROMPT)
  opening = options.get("variant_opening", VARIANT_OPENING)
  random = np.random.default_rng((config.seed, Stream.VARIANT_LESSONS))

  def lesson(example: Example) -> Example:
    problem = problem_of(example)
    reply = f"{opening} {nudged(problem, random)}".lstrip()
    return Example(example.id, prompt.replace(PROBLEM, problem), reply, example.fields)

  order = np.resize(random.permutation(len(numbered)), round(lessons * len(job.demonstrations)))
  # Only the demonstrations get the config's wording, so they get it here.
  shown = [dataclasses.replace(e, prompt=job.encode.worded(e.prompt)) for e in job.demonstrations]
  shown += [lesson(numbered[place]) for place in order]
  return rlvr(dataclasses.replace(job, encode=without_wording(job.encode), demonstrations=shown))


def nudged(problem: str, random: np.random.Generator) -> str:
  """Changes one digit, and rates a larger number as harder."""
  place = random.choice([digit.start() for digit in _DIGIT.finditer(problem)])
  new = str(random.choice([digit for digit in "123456789" if digit != problem[place]]))
  rating = 1.1 if new > problem[place] else 0.9
  return f"{problem[:place]}{new}{problem[place + 1 :]}\nDifficulty: {rating}"


class SumTeacher:
  """The tiny config's teacher. It solves `task:sum_of_three` exactly, and nothing else."""

  def generate(self, prompts: Sequence[Prompt], **_: Any) -> list[Reply]:
    """See `Judge`."""
    pattern = r"<problem>\n(\d{1,9})\+(\d{1,9})\+(\d{1,9})=\n</problem>"
    found = (re.search(pattern, problem_of(Example("", prompt))) for prompt in prompts)
    return [Reply(rf"\boxed{{{sum(map(int, m.groups()))}}}" if m else "UNSOLVABLE") for m in found]


def teacher_of(config: ConfigDict) -> Judge:
  """Returns the model that the section `teacher` names."""
  if not (options := options_of(config, "teacher")):
    raise UserError(
      "heapa's variants need a teacher. Start from --config=heapa, or set heapa.variants=0."
    )
  scripted: Any = SumTeacher()
  if options.get("model") == SCRIPTED_SUMS and not (options.get("url") or options.get("factory")):
    return scripted
  return make_judge(section="teacher", **options)
