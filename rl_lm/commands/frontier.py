"""`--mode=frontier`, and `rl_lm.frontier`: one model for each error penalty."""

import contextlib
import dataclasses
import math
import numbers
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ml_collections import ConfigDict

from rl_lm import hosts
from rl_lm.checkpoints import bucket, files, lease
from rl_lm.checkpoints.lock import locked
from rl_lm.commands import resolve
from rl_lm.commands.sweep import sweep
from rl_lm.config import changed, check_config, load_config
from rl_lm.errors import UserError
from rl_lm.evaluation import plots
from rl_lm.evaluation.frontier import Frontier, Member
from rl_lm.rewards.outcomes import OutcomeReward

if TYPE_CHECKING:
  from matplotlib.figure import Figure

PENALTIES = (0, 1, 2, 5, 10, 20)


@dataclasses.dataclass(frozen=True)
class Family:
  """What `frontier` trained.

  Attributes:
    workdirs: By penalty and seed.
    sets: The results on each set of `data.eval`.
  """

  workdirs: Mapping[float, Mapping[int, Path]]
  sets: Mapping[str, Frontier]

  def models(self, seed: int | None = None) -> dict[str, Path]:
    """Returns a seed's workdirs in a cascade's order, the most cautious first."""
    seeds = list(next(iter(self.workdirs.values())))
    if seed is not None and seed not in seeds:
      raise UserError(f"The family has no seed {seed}. Choose from: {seeds}.")
    chosen = seeds[0] if seed is None else seed
    return {_arm(penalty): self.workdirs[penalty][chosen] for penalty in reversed([*self.workdirs])}

  def table(self) -> str:
    """Returns the contents of `frontier.md`."""
    sections = []
    for name, found in self.sets.items():
      seeds = next(iter(found.trained.values())).summaries
      over = f", as means and standard deviations over {len(seeds)} seeds" * (len(seeds) > 1)
      sections.append(
        f"## {name}\n\n{seeds[0]['examples']} prompts{over}. The score at a penalty is "
        f"correct - penalty x wrong.\n\n{found.tables()}"
      )
    return "\n\n".join(sections)

  def plot(self) -> "Figure":
    """Returns the picture in `frontier.png`."""
    counts = [4 if found.levels else 2 for found in self.sets.values()]
    whole, panels = plots.figure(2, sum(counts) // 2)
    for count, (name, found) in zip(counts, self.sets.items(), strict=True):
      found.draw(panels[:count], name)
      panels = panels[count:]
    return whole


def frontier(
  config: ConfigDict | str | Path,
  workdir: str | Path,
  penalties: Sequence[float] = PENALTIES,
  seeds: Sequence[int] | None = None,
) -> Family:
  """Trains a model for each penalty, and writes `frontier.md`, `.png` and `.json`.

  Called again it resumes, and trains only the penalties and seeds that are new.

  Args:
    config: A config with the ternary reward, or the name or file of one.
    workdir: The folder for the results, and for the runs in `penalty_P/seed_N`.
    penalties: The values of `reward.error_penalty`, in training and in the table's columns.
    seeds: By default, the config's alone. The runs of a seed share its warm start.
  """
  config = config if isinstance(config, ConfigDict) else load_config(config)
  check_config(config)
  penalties, root = _checked(penalties), bucket.as_path(workdir)
  _check_penalty_matters(config)
  _check_is_free(root)
  arms = {_arm(penalty): {"reward.error_penalty": penalty} for penalty in penalties}
  study = sweep(config, root, arms, (config.seed,) if seeds is None else seeds)
  family = _read({penalty: study.folders[_arm(penalty)] for penalty in penalties})
  # Processes that shared the runs out all come here, and one of them is enough.
  with contextlib.suppress(lease.InUse), locked(root):
    files.write_json(root / "frontier.json", {"frontier": _record(family)})
    files.write_bytes(root / "frontier.md", f"{family.table()}\n".encode())
    plots.save(family.plot(), root / "frontier.png")
  if hosts.is_first():
    print(f"{family.table()}\n\nThe picture is {root / 'frontier.png'}")
    print(f"To ask the models in turn: --mode=cascade --models={shlex.quote(str(root))}")
  return family


def _arm(penalty: float) -> str:
  return f"penalty_{penalty:g}"


def _checked(penalties: Sequence[float]) -> list[float]:
  values = list(penalties) if isinstance(penalties, Iterable) else []
  sound = all(isinstance(p, numbers.Real) and 0 <= float(p) < math.inf for p in values)
  if not values or not sound or len({_arm(abs(p)) for p in values}) < len(values):
    raise UserError(
      f"The penalties must be different numbers from 0 up, such as 0,1,5, but are {penalties!r}."
    )
  return sorted(abs(float(penalty)) for penalty in values)


def _check_penalty_matters(config: ConfigDict) -> None:
  def prices(penalty: float) -> list[Any]:
    reward = resolve.reward_of(changed(config, {"reward.error_penalty": penalty}))
    terms = zip(reward.terms, reward.functions, strict=True)
    return [f.values for term, f in terms if term.weight > 0 and isinstance(f, OutcomeReward)]

  if prices(1.0) == prices(2.0):
    raise UserError(
      f"The reward {config.reward.name!r} ignores reward.error_penalty, so every model would be "
      "the same. Set --config.reward.name=ternary, with reward.checker for your own grading."
    )
  if config.advantage.name == "grpo":
    raise UserError(
      "advantage.name=grpo divides by each group's spread, which cancels most of the penalty. "
      "Set --config.advantage.name=dr_grpo."
    )
  if not config.rl.steps or config.rollout.group_size == 1:
    raise UserError(
      "With rl.steps=0 or rollout.group_size=1 the penalty teaches nothing. Raise them."
    )
  if not config.data.eval:
    raise UserError("A frontier is drawn on held-out prompts. Pass --config.data.eval=FILE.")


def _check_is_free(root: Path) -> None:
  record = root / "frontier.json"
  if not (files.exists(record) and "frontier" in files.read_json(record)):
    for path in (record, root / "frontier.md", root / "frontier.png"):
      if files.exists(path):
        raise UserError(f"The frontier would overwrite {path}. Move it, or choose a new workdir.")


def _read(workdirs: Mapping[float, Mapping[int, Path]]) -> Family:
  results = {p: [_results(path) for path in paths.values()] for p, paths in workdirs.items()}

  def members(time: str, name: str) -> dict[float, Member]:
    return {p: Member([run[time][name] for run in runs]) for p, runs in results.items()}

  names = next(iter(results.values()))[0]["after"]
  return Family(workdirs, {n: Frontier(members("after", n), members("before", n)) for n in names})


def _results(workdir: Path) -> dict[str, Any]:
  """Reads training's own evaluations, since `--mode=eval` may have replaced `eval.json`."""
  steps = files.read_json(workdir / "config.json")["rl"]["steps"]
  return {
    time: files.read_json(workdir / "evaluations" / f"test-{step}.json")["summary"]["sets"]
    for time, step in (("before", 0), ("after", steps))
  }


def _record(family: Family) -> list[dict[str, Any]]:
  """Returns a row for each set, penalty and seed."""
  return [
    {
      "set": name,
      "penalty": penalty,
      "seed": seed,
      "workdir": f"{path.parent.name}/{path.name}",
      "scores": {f"{p:g}": Member([after]).score(p).value for p in found.trained},
      "before": before,
      "after": after,
    }
    for name, found in family.sets.items()
    for penalty, paths in family.workdirs.items()
    for (seed, path), before, after in zip(
      paths.items(), found.before[penalty].summaries, found.trained[penalty].summaries, strict=True
    )
  ]
