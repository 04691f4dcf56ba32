"""The judge's two uses: picking the best of several responses, and pairs to train on."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from rl_lm.checkpoints import files
from rl_lm.data.pairs import pair_of
from rl_lm.errors import UserError
from rl_lm.recipes.openrm.judge import SearchingJudge
from rl_lm.recipes.parts import Record, check_unchanged, in_parts, write_rows
from rl_lm.recipes.rlvr import rlvr
from rl_lm.recipes.teachers import unload
from rl_lm.rewards.judges import Failure, Prompt
from rl_lm.rewards.judges.cache import fingerprint
from rl_lm.training.job import Job
from rl_lm.types import Group, Score

FOLDER = "selected_pairs"
_FATES = {2: "kept", -2: "contradicted", None: "no_verdict"}


def rounds_won(
  judge: SearchingJudge, pools: Sequence[tuple[Prompt, Sequence[str]]]
) -> list[list[int] | Failure]:
  """Runs a knockout among each prompt's responses. Returns how many rounds each got through.

  Neighbours meet, in both orders, and equal texts enter as one. The earlier wins a draw. An odd one
  out goes through and comes first in the next round, so that it has no two byes in a row.
  """
  rounds = [dict.fromkeys(responses, 0) for _, responses in pools]
  left = {pool: [*own] for pool, own in enumerate(rounds)}
  failures: dict[int, Failure] = {}
  judged: set[tuple[int, str]] = set()
  while left := {pool: own for pool, own in left.items() if len(own) > 1}:
    matches = [
      (p, a, b) for p, own in left.items() for a, b in zip(own[::2], own[1::2], strict=False)
    ]
    votes = judge.votes([(pools[pool][0], a, b) for pool, a, b in matches])
    left = {pool: own[-1:] if len(own) % 2 else [] for pool, own in left.items()}
    for (pool, a, b), found in zip(matches, votes, strict=True):
      if isinstance(found, Failure):
        failures[pool] = found
        left.pop(pool, None)
      elif pool in left:
        left[pool].append(b if (found or 0) < 0 else a)
        if found is not None:
          judged |= {(pool, a), (pool, b)}
    for pool, own in left.items():
      if len(own) == 1 and (pool, own[0]) not in judged:  # Else it would pay to baffle the judge.
        failures[pool] = Failure("The judge gave no verdict in any match of the winner's.")
      for text in own:
        rounds[pool][text] += 1
  return [
    failures.get(pool) or [rounds[pool][text] for text in responses]
    for pool, (_, responses) in enumerate(pools)
  ]


class Knockout:
  """A reward, and so a scorer for `best_of_n`: the rounds that each of a group got through.

  Its options are those of `SearchingJudge`.
  """

  is_relative = True

  def __init__(self, **options: Any) -> None:
    self._judge = SearchingJudge(**options)
    self.check_ready = self._judge.check_ready
    self.concurrent = getattr(self._judge.model, "concurrent", False)
    self.needs_timeout = getattr(self._judge.model, "needs_timeout", True)

  def resume_inputs(self) -> dict[str, str]:
    """The judge's run and corpora lie outside the config."""
    return {name: fingerprint(value)[:12] for name, value in self._judge.settings.items()}

  def __call__(self, episodes: Group) -> list[Score]:
    pool = episodes[0].example.prompt, [episode.text for episode in episodes]
    (found,) = rounds_won(self._judge, [pool])
    if isinstance(found, Failure):
      return [Score(None, error=found.cause)] * len(episodes)
    return [Score(float(rounds)) for rounds in found]


class SelectPairs:
  """A recipe that trains only on the pairs whose label the judge confirms in both orders.

  Its options are those of `SearchingJudge`.
  """

  def __init__(self, **options: Any) -> None:
    self._judge = SearchingJudge(**options)

  def __call__(self, job: Job) -> dict[str, Any]:
    folder, settings = job.workdir.path / FOLDER, self._judge.settings
    rows = [{"prompt": example.prompt, **pair_of(example)._asdict()} for example in job.examples]
    final = job.workdir.has_checkpoint
    check_unchanged(folder / "inputs.json", settings, final)
    records = in_parts(folder, "the judge", settings, rows, self._fates, final)
    unload(self._judge.model)
    kept = [place for place, record in enumerate(records) if record["fate"] == "kept"]
    summary = {"pairs": len(rows), "kept": 0, **collections.Counter(r["fate"] for r in records)}
    write_rows(folder / "train.jsonl", (rows[place] for place in kept))
    files.write_json(folder / "summary.json", summary)
    if not kept:
      raise UserError(
        f"The judge confirmed none of the pairs: {summary}. Check it with --mode=eval in its own "
        "workdir, with these pairs as data.eval."
      )
    examples = [job.examples[place] for place in kept]
    shown = job.demonstrations
    if not job.config.supervised.data:  # The warm start must not teach a rejected label either.
      ids = {example.id for example in examples}
      shown = [example for example in shown if example.id in ids]
    method = job.method_on(examples)
    return rlvr(dataclasses.replace(job, examples=examples, demonstrations=shown, method=method))

  def _fates(self, rows: Sequence[Record]) -> list[Record]:
    self._judge.check_ready()
    decided = {
      place: (row["prompt"], row["chosen"], row["rejected"])
      for place, row in enumerate(rows)
      if row["probability"] > 0.5
    }
    votes = dict(zip(decided, self._judge.votes([*decided.values()]), strict=True))
    return [_fate(votes[i]) if i in votes else {"fate": "tied_label"} for i in range(len(rows))]


def _fate(votes: int | Failure | None) -> Record:
  if isinstance(votes, Failure):
    return {"fate": "judge_failed", "error": votes.cause}
  return {"fate": _FATES.get(votes, "undecided")}
