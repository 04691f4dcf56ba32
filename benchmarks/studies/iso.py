"""ISO against AdamW and Muon on the quickstart: steps and time to a matched score.

  python -m benchmarks.studies.iso FOLDER

Every run starts from one warm start. Each optimizer's rate is chosen on validation prompts with two
seeds, and then runs five other seeds, which are scored on test prompts.
"""

import itertools
import statistics
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

import rl_lm
from rl_lm.config import changed
from rl_lm.evaluation import plots
from rl_lm.evaluation.studies import Figures, Study, draw_band, read_metric

RATES = [float(f"{digit}e{power}") for power in range(-6, 0) for digit in (1, 2, 3, 6)]
# Where each search starts. It widens until the best rate has two worse ones on both sides.
FIRST_RATES = {"adamw": 1e-4, "iso_adamw": 1e-4, "muon": 3e-4, "iso_muon": 3e-4, "spectrum": 1e-2}
TUNING_SEEDS, SEEDS = (5, 6), (0, 1, 2, 3, 4)
MATCHED = 0.9  # The share of AdamW's gain that counts as matching it.
SCORE = "eval/validation/score"


def arm(optimizer: str, rate: float) -> dict[str, object]:
  name = {"spectrum": "benchmarks.studies.spectrum_only:spectrum_only"}.get(optimizer, optimizer)
  return {"optimizer.name": name, "optimizer.learning_rate": rate}


def warm_start(folder: Path) -> tuple[ConfigDict, float]:
  """Returns the config of RL from the warm start, and the test score that it starts from."""
  config = rl_lm.load_config("quickstart")
  config.eval.update(samples=2, pass_at=(), ban_abstention=False, max_examples=192)
  base = rl_lm.sweep(config, folder, {"base": {"rl.steps": 0}}, [0])
  config.model.name = str(base.folders["base"][0] / "hf")
  config.supervised.steps = config.checkpoint.every = config.log.groups = 0
  config.data.task.train_examples = config.rl.steps * config.rollout.prompts_per_step
  config.data.eval, config.eval.every = "", 5
  return config, base.mean("base", "score")


def tune(config: ConfigDict, folder: Path) -> tuple[Study, dict[str, float]]:
  """Returns the search, and each optimizer's rate with the best mean score over a run."""

  def figures(run: Path) -> Figures:
    scores = list(read_metric(run, SCORE).values())
    return {"mean score": statistics.fmean(scores), "last score": scores[-1]}

  config = changed(config, {"data.validation": "task:sum_of_three/validation"})
  best, tried = dict(FIRST_RATES), {name: set[float]() for name in FIRST_RATES}
  while True:
    for name, rate in best.items():
      tried[name].update(RATES[max(RATES.index(rate) - 2, 0) : RATES.index(rate) + 3])
    arms = {f"{name}@{rate:g}": arm(name, rate) for name in best for rate in sorted(tried[name])}
    study = rl_lm.sweep(config, folder, arms, TUNING_SEEDS, figures)
    found = {n: max(tried[n], key=lambda r: study.mean(f"{n}@{r:g}", "mean score")) for n in best}
    if found == best:
      return study, best
    best = found


def steps_to(target: float, scores: Mapping[int, float]) -> float | None:
  """Returns where the straight lines through the scores first reach `target`, if they do."""
  for (step, score), (next_step, next_score) in itertools.pairwise(sorted(scores.items())):
    if score < target <= next_score:
      return step + (next_step - step) * (target - score) / (next_score - score)
  return None


def compare(
  config: ConfigDict, folder: Path, rates: Mapping[str, float], start: float
) -> tuple[Study, float]:
  """Returns the runs at the chosen rates, and the score that they are to match."""
  config = changed(config, {"data.validation": "task:sum_of_three/test"})
  arms = {name: arm(name, rate) for name, rate in rates.items()}
  _, scores = rl_lm.sweep(config, folder, arms, SEEDS).curve("adamw", SCORE)
  target = start + MATCHED * (scores[:, -4:].mean() - start)

  def figures(run: Path) -> Figures:
    scores = {0: start, **read_metric(run, SCORE)}
    steps = steps_to(target, scores)
    # The median leaves out compiling, which is most of a run this short.
    seconds = statistics.median(read_metric(run, "step_seconds").values())
    return {
      "final score": statistics.fmean(list(scores.values())[-4:]),
      "steps to match": steps,
      "seconds to match": steps and steps * seconds,
      "seconds a step": seconds,
    }

  return rl_lm.sweep(config, folder, arms, SEEDS, figures), target


def draw(search: Study, final: Study, start: float, target: float, path: Path) -> None:
  whole, (by_rate, by_step) = plots.figure(2)
  for number, name in enumerate(FIRST_RATES):
    arms = [arm for arm in search.figures if arm.startswith(f"{name}@")]
    rates = [float(arm.partition("@")[2]) for arm in arms]
    scores = np.array([search.values(arm, "mean score") for arm in arms]).T
    draw_band(by_rate, rates, scores, color=f"C{number}", marker="o")
    steps, scores = final.curve(name, SCORE)
    draw_band(by_step, [0, *steps], np.insert(scores, 0, start, 1), color=f"C{number}", label=name)
  by_rate.set(xscale="log", xlabel="learning rate", ylabel="mean validation score")
  by_step.axhline(target, color="gray", linestyle=":", label="score to match")
  by_step.set(xlabel="step", ylabel="test score")
  by_step.legend(loc="lower right", fontsize="small")
  plots.save(whole, path)


def main(folder: Path) -> None:
  config, start = warm_start(folder / "warm_start")
  search, rates = tune(config, folder / "rates")
  print(search.table(), f"Chosen: {rates}", sep="\n\n")
  final, target = compare(config, folder / "final", rates, start)
  print(f"The score starts at {start:.3f}, and matches at {target:.3f}.", final.table(), sep="\n\n")
  draw(search, final, start, target, folder / "iso.png")


if __name__ == "__main__":
  main(Path(sys.argv[1]))
