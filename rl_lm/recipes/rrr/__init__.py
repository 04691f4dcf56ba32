"""After Retell, Reward, Repeat (arXiv 2601.17226): GRPO on a judge's reading of a story's stages.

The scoring rules are ours. See docs/rrr.md.
"""

from typing import Any

from rl_lm import hosts
from rl_lm.checkpoints import files
from rl_lm.errors import UserError
from rl_lm.recipes.rlvr import rlvr
from rl_lm.recipes.rrr.agreement import agreement, read_labelled
from rl_lm.recipes.rrr.reward import judge_in
from rl_lm.training.job import Job


def rrr(job: Job, *, labelled: str = "") -> dict[str, Any]:
  """Trains as `rlvr` does, after checking the judge against the stories in the file `labelled`."""
  if labelled and not job.stage("rl", job.config.rl.steps).started:
    if not (judge := judge_in(job.method.reward)):
      raise UserError("rrr.labelled checks the judge of story_reward. Add that to reward.name.")
    found = hosts.on_first(lambda: agreement(judge, read_labelled(labelled)))
    files.write_json(job.workdir.evaluations / "judge_agreement.json", found)
    if hosts.is_first():
      shown = (f"{name} {'undefined' if x is None else round(x, 3)}" for name, x in found.items())
      print(f"The judge against {labelled}: {', '.join(shown)}")
  return rlvr(job)
