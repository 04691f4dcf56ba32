"""The abstention frontier on three seeds, then cascades and votes over its models.

  python -m benchmarks.studies.hesitation FOLDER

The controls are the penalty 0, which pays for right answers alone, and the warm start. All models
of a seed share that warm start, and take the same steps on the same prompts. Run again, it resumes.
"""

import functools
import json
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

import rl_lm
from rl_lm.commands.frontier import Family
from rl_lm.config import changed
from rl_lm.evaluation import plots
from rl_lm.evaluation.curves import Comparison, Curve

CONFIG = "frontier"
SEEDS = (0, 1, 2)
BUDGET = 16
FIGURES = ("queries", "correct", "wrong", "abstain")
# Each arm's method, and the penalties of the models that it asks.
ARMS = {
  "cascade": ("cascade", (10, 5, 2, 1, 0)),
  "self_cascade_1": ("self_cascade", (1,)),
  "self_cascade_5": ("self_cascade", (5,)),
  "vote_0": ("vote", (0,)),
  "vote_1": ("vote", (1,)),
}


def measure(
  family: Family, method: str, penalties: Sequence[float], folder: Path, seed: int
) -> dict[str, float]:
  """Returns a method's figures at its full budget."""
  config = changed(rl_lm.load_config(CONFIG), {"seed": seed})
  models = {f"λ = {penalty}": family.workdirs[penalty][seed] for penalty in penalties}
  budget = None if method == "cascade" else BUDGET
  (curve,) = rl_lm.cascade(config, folder, models, budget, method).sets["test"]
  return {name: curve.points[max(curve.points)][name] for name in FIGURES}


def mean_curve(folders: Sequence[Path]) -> Curve:
  """Averages the seeds' curves at each budget."""
  curves = [json.loads((f / "cascade.json").read_bytes())["sets"]["test"][0] for f in folders]
  points = {
    int(budget): {
      name: statistics.fmean(curve["points"][budget][name] for curve in curves)
      for name in (*FIGURES, "conditional_accuracy")
    }
    | {"examples": point["examples"]}
    for budget, point in curves[0]["points"].items()
  }
  return Curve(curves[0]["method"], curves[0]["models"], points)


def main() -> None:
  folder = Path(sys.argv[1])
  family = rl_lm.frontier(CONFIG, folder / "family", seeds=SEEDS)
  arms = {name: functools.partial(measure, family, *arm) for name, arm in ARMS.items()}
  study = rl_lm.sweep(CONFIG, folder / "cascades", arms, SEEDS)
  means = Comparison({"test": [mean_curve([*runs.values()]) for runs in study.folders.values()]})
  plots.save(means.plot(), folder / "cascades.png")
  print(f"\n{study.table()}\n\n{means.table()}\n\nThe picture is {folder / 'cascades.png'}")


if __name__ == "__main__":
  main()
