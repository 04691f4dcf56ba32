"""RLAIF and direct RLAIF with a faulty judge, against the true labels and the true reward.

  python -m benchmarks.studies.rlaif FOLDER [validation]

The task is `rotate` of `digit_tasks`, and the judge is a script. Every arm takes the same Dr.GRPO
steps, and is scored by the true reward. The settings were chosen so that `true_labels` learns on
the validation prompts, with a seed that the test does not use.
"""

import dataclasses
import random
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from scipy.special import expit

import rl_lm
from benchmarks.studies.digit_tasks import SEEDS, Testbed
from rl_lm.checkpoints.files import read_json
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.config import changed
from rl_lm.evaluation.studies import Figures
from rl_lm.types import Messages

STEPS, PROMPTS, GROUP = 60, 16, 8
PAIRS = STEPS * PROMPTS * GROUP // 2  # With two orders each, both methods may ask as often.
_SEEDS = {"validation": (100,), "test": SEEDS}


@dataclasses.dataclass(frozen=True)
class ScriptedJudge:
  """Reads the judge's real prompt. Its opinion of a response is in logits.

  Attributes:
    skill: How much more it likes a right response than a wrong one.
    noise: The standard deviation of an error that is always the same for one prompt and response.
    bias: How much more it likes the response that it is shown first.
  """

  skill: float
  noise: float
  bias: float

  def probabilities(self, prompts: Sequence[Messages], verdicts: Sequence[str]) -> list[np.ndarray]:
    found = []
    for (message,) in prompts:
      question, *responses = re.findall(r"<re[^>]*>\n(.*?)\n</re", message["content"], re.DOTALL)
      opinions = [self._opinion(question, response) for response in responses]
      if len(opinions) == 2:
        first = expit(opinions[0] - opinions[1] + self.bias)
        found.append(np.array([first, 1 - first]))
      else:
        found.append(np.eye(len(verdicts))[round(expit(opinions[0]) * (len(verdicts) - 1))])
    return found

  def _opinion(self, question: str, response: str) -> float:
    by = "abcd".index(question[4])
    right = response.split()[-1:] == [question[by:4] + question[:by]]
    return self.skill * (right - 0.5) + random.Random(question + response).gauss(0, self.noise)


def faulty_judge() -> ScriptedJudge:
  return ScriptedJudge(skill=2, noise=2, bias=2)


def perfect_judge() -> ScriptedJudge:
  return ScriptedJudge(skill=40, noise=0, bias=0)


def arms(testbed: Testbed) -> dict[str, ConfigDict]:
  data = str(testbed.data / "rotate_train.jsonl")
  shared = {
    "data.train": data,
    "rl.steps": STEPS,
    "rollout": {"prompts_per_step": PROMPTS, "group_size": GROUP},
    # With AdamW, this small reward model fits its pairs slowly and the policy then exploits it.
    "optimizer": {"name": "muon", "learning_rate": 1e-3},
  }

  def arm(changes: dict[str, Any]) -> ConfigDict:
    return changed(testbed.config, shared | changes)

  def labelled_by(judge: str) -> ConfigDict:
    config = arm({"recipe": "rlaif", "reward.name": "reward_model"})
    shipped = rl_lm.load_config("rlaif")
    with config.unlocked():
      config.update({name: shipped[name] for name in ("judge", "rlaif", "bradley_terry")})
    options = {"pairs": PAIRS, "reward_steps": 320, "reward_learning_rate": 3e-3}
    own = {"judge.factory": f"{__name__}:{judge}", "bradley_terry.learning_rate": 3e-3}
    return changed(config, own | {"rlaif": options})

  return {
    "true_reward": arm({}),
    "direct": arm({"reward.name": "judge", "judge.factory": f"{__name__}:faulty_judge"}),
    "true_labels": labelled_by("perfect_judge"),
    "rlaif": labelled_by("faulty_judge"),
  }


def main(folder: Path, split: str = "test") -> None:
  testbed = Testbed(folder / "testbed")

  def figures(run: Path) -> Figures:
    (last,) = (c for c in Workdir(run).store.all() if c.path.match(f"rl/{STEPS}"))
    summary = run / "judge_labels/train_summary.json"
    labels = read_json(summary) if summary.exists() else {}
    return {
      "correct before": testbed.accuracy(testbed.base, "rotate", split, run),
      "correct": testbed.accuracy(testbed.weights(last), "rotate", split, run),
      **{name: labels.get(name) for name in ("labelled", "orders_agree", "first_position")},
    }

  print(rl_lm.sweep("grpo", folder / split, arms(testbed), _SEEDS[split], figures).table())


if __name__ == "__main__":
  main(Path(sys.argv[1]), *sys.argv[2:])
