"""The config's section `heapa`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from rl_lm.errors import UserError
from rl_lm.options import from_options

PROBLEM = "{problem}"
VARIANT_PROMPT = """\
Rewrite the problem with its numbers changed a little. Do not solve it. Then rate its difficulty \
beside the original, from 0.75 (easier) to 1.33 (harder).

Problem: A pen costs 3 dollars. What do 4 pens cost?
New problem: A pen costs 7 dollars. What do 6 pens cost?
Difficulty: 1.1

Problem: {problem}"""
VARIANT_OPENING = "New problem:"
TEACHER_PROMPT = """\
If the problem below is not a complete problem with one answer, reply UNSOLVABLE. If it comes with \
anything else, such as a solution, first copy the problem alone between <clean> and </clean>.

{problem}

Solve the problem briefly, and end with "The answer is" and the answer in \\boxed{}."""


@dataclasses.dataclass(frozen=True)
class Options:
  """docs/heapa.md describes each."""

  capacity: int = 1_000_000
  low_fraction: float = 0.5
  mixed: bool = False
  refresh: str = "path"
  refill_every: int = 0
  reward_range: tuple[float, float] = (0.0, 1.0)
  variants: int = 1
  variant_tokens: int = 256
  variant_prompt: str = VARIANT_PROMPT
  variant_opening: str = VARIANT_OPENING
  teacher_tokens: int = 1024
  teacher_prompt: str = TEACHER_PROMPT
  delay: int = 1
  audits: int = 16
  keep_columns: tuple[str, ...] = ()

  @classmethod
  def checked(cls, options: Mapping[str, Any], config: ConfigDict, prompts: int) -> "Options":
    """Returns the options for a training set of so many prompts, or raises a `UserError`."""
    given = from_options(cls, "heapa", options)
    ends = [x for x in given.reward_range if isinstance(x, int | float) and math.isfinite(x)]
    for name, fine, wanted in (
      ("capacity", given.capacity >= prompts, f"at least the {prompts} prompts of data.train"),
      ("low_fraction", 0 <= given.low_fraction <= 1, "from 0 to 1"),
      ("refresh", given.refresh in ("path", "child", "none"), "path, child or none"),
      ("refill_every", given.refill_every >= 0, "0 or more"),
      (
        "reward_range",
        len(ends) == len(given.reward_range) == 2 and ends[0] < ends[1],
        "a wrong answer's reward and then a right one's, such as (-1, 1)",
      ),
      ("variants", given.variants >= 0, "0 or more"),
      ("variant_tokens", given.variant_tokens >= 1, "at least 1"),
      ("variant_prompt", PROBLEM in given.variant_prompt, f"a text with {PROBLEM} in it"),
      ("teacher_tokens", given.teacher_tokens >= 1, "at least 1"),
      ("teacher_prompt", PROBLEM in given.teacher_prompt, f"a text with {PROBLEM} in it"),
      ("delay", given.delay >= 1, "at least 1"),
      ("audits", given.audits >= 0, "0 or more"),
      ("keep_columns", all(isinstance(x, str) for x in given.keep_columns), "a tuple of names"),
    ):
      if not fine:
        raise UserError(f"heapa.{name} is {getattr(given, name)!r}, but must be {wanted}.")
    rollout = config.rollout
    refills = "dynamic_sampling" in rollout.collector
    if refills and rollout.max_staleness and config.mesh.sampler.devices:
      raise UserError(
        "heapa cannot refill a batch for dynamic_sampling while the sampler works ahead on devices "
        "of its own. Set mesh.sampler.devices=0 or rollout.max_staleness=0."
      )
    return given
