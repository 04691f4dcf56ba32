"""Re:Form: a model learns to specify Dafny programs, from the verifier's verdicts.

arXiv 2507.16331. docs/dafny.md says what is from the paper and what is ours.
"""

import dataclasses
from typing import Any

import numpy as np

from rl_lm.errors import UserError
from rl_lm.recipes.parts import write_rows
from rl_lm.recipes.rlvr import rlvr
from rl_lm.rollout.seams import declares
from rl_lm.training.job import Job


@declares(warm_start_keys=("dafny.",))
def dafny(job: Job, *, supervised_share: float = 0.4) -> dict[str, Any]:
  """Saves the curated programs, shows the policy some of them, and trains by RL on the others.

  Args:
    job: Its rows have been through `dafny_programs`.
    supervised_share: The part of `data.train` that only the supervised stage sees. At 1, or with
      `supervised.data`, RL has every row.
  """
  if not 0 < supervised_share <= 1:
    raise UserError(f"dafny.supervised_share is {supervised_share}, but must be in (0, 1].")
  config, examples = job.config, job.examples
  if not config.data.train.startswith("task:") and not job.workdir.has_checkpoint:
    rows = ({"example": e.id, "program": e.fields.get("program")} for e in examples)
    write_rows(job.workdir.path / "curated.jsonl", rows)
  if config.supervised.steps and not config.supervised.data and supervised_share < 1:
    if len(examples) < 2:
      raise UserError("One program cannot be shared out. Set dafny.supervised_share=1.")
    order = np.random.default_rng(config.seed).permutation(len(examples)).tolist()
    count = min(max(round(supervised_share * len(order)), 1), len(order) - 1)
    rest = [examples[place] for place in sorted(order[count:])]
    kept_back = {example.id for example in rest}
    shown = [example for example in job.demonstrations if example.id not in kept_back]
    job = dataclasses.replace(job, examples=rest, demonstrations=shown, method=job.method_on(rest))
  return rlvr(job)
