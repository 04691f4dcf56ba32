"""HeaPA's step: take in checked variants, refill, draw at the boundary, and write new variants."""

import collections
import functools
import hashlib
import itertools
import json
import math
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from ml_collections import ConfigDict

from rl_lm import hosts
from rl_lm.checkpoints import files
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.errors import UserError
from rl_lm.recipes.heapa.advice import Advice, warn
from rl_lm.recipes.heapa.options import Options
from rl_lm.recipes.heapa.pool import Place, Pool
from rl_lm.recipes.heapa.scripted import teacher_of
from rl_lm.recipes.heapa.teacher import Teacher, Verdict, agrees
from rl_lm.recipes.heapa.variants import Writer, gives_answer, problem_of, variant_of
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.rollout.seams import Handle
from rl_lm.rollout.seeds import Stream
from rl_lm.training.run import Run
from rl_lm.types import Example, Group

_OUTCOMES = (
  "accepted",
  "empty",
  "duplicate",
  "too_long",
  "gives_answer",
  "unsolvable",
  "reworded",
  "unanswered",
  "failed",
)


class _Pending(NamedTuple):
  """A variant on its way to the pool. One with a `fault` is not shown to the teacher."""

  parent: int
  parent_score: float
  problem: str
  difficulty: float
  fault: str


class HeapSource:
  """A prompt source. Its records are the `examples` in order, and then the accepted variants.

  Args:
    examples: The training set.
    config: Names the teacher, in the section `teacher`.
    encode: The policy's prompt encoder.
    held_out: Reads the prompts that no variant may repeat.
    workdir: Gets each variant with its verdict.
    **options: See `Options`.
  """

  def __init__(
    self,
    examples: Sequence[Example],
    *,
    config: ConfigDict,
    encode: PromptEncoder,
    held_out: Callable[[], Iterable[Example]],
    workdir: Workdir | None = None,
    **options: Any,
  ) -> None:
    self._options = given = Options.checked(options, config, len(examples))
    self._originals, self._config, self._encode = examples, config, encode
    self._folder = workdir.path / "variants" if workdir and config.log.groups else None
    self._given: set[bytes] = set()
    self._teacher: Teacher | None = None
    if given.variants:
      self._teacher = Teacher(teacher_of(config), given.teacher_prompt, given.teacher_tokens)
      known = itertools.chain(getattr(examples, "unmeasured", examples), held_out())
      self._given = {_key(problem_of(example)) for example in known}
    wording = given.variant_prompt, given.variant_opening
    self._writer = Writer(encode, *wording, given.variant_tokens, config.rollout.temperature)
    order = np.random.default_rng((config.seed, Stream.POOL_ORDER))
    self.pool = Pool(len(examples), given.capacity, given.low_fraction, order)
    self._variants: list[tuple[int, str, str]] = []  # Its original, its problem and its answer.
    self._accepted: set[bytes] = set()
    self._step, self._failures_in_a_row = -1, 0
    self._drawn: dict[int, list[int]] = {}  # By step, until their groups are observed.
    self._parents: list[tuple[int, float]] = []  # Observed since variants were last written.
    self._pending: dict[int, list[_Pending]] = {}  # By the step that takes them in.
    self._verdicts: dict[int, Callable[[], list[Verdict]]] = {}
    self._advice = Advice(config, given, examples)
    self._counts: dict[str, float] = collections.defaultdict(int)

  def examples(self, count: int, run: Handle) -> list[Example]:
    """Returns a batch. Asked again within a step, as by dynamic sampling, it only draws."""
    options, is_new = self._options, run.step > self._step
    random = np.random.default_rng((run.seed, Stream.POOL, run.step))
    if is_new:
      self._step = run.step
      self._ask_teacher()  # After a resume.
      self._take_in(cast(Run, run))
    is_due = is_new and options.refill_every and run.step % options.refill_every == 0
    if is_due or len(self.pool) < count:
      self._counts["reinserted"] += self.pool.refill(random, options.refresh)
    records = self.pool.draw(count, random, options.mixed)
    if len(records) < count:  # Every record is in some batch already.
      drawn = [record for batch in (records, *self._drawn.values()) for record in batch]
      records += np.resize(random.permutation(drawn), count - len(records)).tolist()
    self._drawn.setdefault(run.step, []).extend(records)
    self._counts["drawn_variants"] += sum(record >= len(self._originals) for record in records)
    if is_new:
      self._write_variants(cast(Run, run))
    return [self._example(record) for record in records]

  def observe(self, groups: Sequence[Group]) -> None:
    """Archives the oldest batch, each record with its mean reward, or else its old score."""
    records = self._drawn.pop(min(self._drawn))
    ids = {record: self._example(record).id for record in records}
    episodes = [episode for group in groups for episode in group]
    if episodes and {*ids.values()}.isdisjoint(episode.example.id for episode in episodes):
      raise UserError("heapa finds a prompt's groups by `Example.id`, which the collector changed.")
    rewards = collections.defaultdict(list)
    for episode in episodes:
      if episode.score.total is not None and not episode.off_policy:
        rewards[episode.example.id].append(episode.score.total)
    self._advice.see_rewards(episodes)
    wrong, right = self._options.reward_range
    for record, name in ids.items():
      if self.pool.place(record) == Place.DRAWN:  # A repeat may have come back before.
        score = self.pool.score(record)
        if rewards[name]:
          score = 2 * (statistics.fmean(rewards[name]) - wrong) / (right - wrong) - 1
          self._parents.append((record, score))
        self.pool.archive(record, score)

  def step_metrics(self) -> dict[str, float]:
    """Returns the pool's figures, and the counts since the last call."""
    names = ["written", "tokens", *_OUTCOMES, "wait_seconds"] if self._teacher else []
    counts = dict.fromkeys([*names, "reinserted"], 0) | self._counts
    self._counts.clear()
    return {f"heapa/{name}": value for name, value in (self.pool.describe() | counts).items()}

  def stop_workers(self) -> None:
    """Stops the teacher, at the end of the stage."""
    self._verdicts.clear()
    if self._teacher:
      self._teacher.stop()

  def get_state(self) -> dict[str, Any]:
    """Returns the state. It holds pending variants without verdicts, so it waits for no teacher."""
    return self._state_with(self.pool.get_state)()

  def snapshot_state(self) -> Callable[[], dict[str, Any]]:
    """Returns what gives the present state later, at a cost that does not grow with the pool."""
    return self._state_with(self.pool.snapshot_state())

  def set_state(self, state: Mapping[str, Any]) -> None:
    """Restores it."""
    self.stop_workers()
    self.pool.set_state(state["pool"])
    self._variants = [tuple(variant) for variant in state["variants"]]
    self._accepted = {_key(problem) for _, problem, _ in self._variants}
    self._step, self._failures_in_a_row = state["step"], state["failures_in_a_row"]
    self._drawn = {step: list(records) for step, records in state["drawn"]}
    self._parents = [tuple(parent) for parent in state["parents"]]
    self._pending = {step: [_Pending(*x) for x in batch] for step, batch in state["pending"]}
    self._counts.clear()

  def _state_with(self, pool: Callable[[], Any]) -> Callable[[], dict[str, Any]]:
    variants, count = self._variants, len(self._variants)  # It only ever grows.
    small = {
      "step": self._step,
      "failures_in_a_row": self._failures_in_a_row,
      "drawn": [(step, list(records)) for step, records in self._drawn.items()],
      "parents": list(self._parents),
      "pending": list(self._pending.items()),
    }
    return lambda: {**small, "pool": pool(), "variants": variants[:count]}

  def _write_variants(self, run: Run) -> None:
    parents, self._parents = self._parents * self._options.variants, []
    if not 0 < len(parents) <= self.pool.room:
      return
    drafts = self._writer.write([problem_of(self._example(record)) for record, _ in parents], run)
    self._counts["written"] += len(drafts)
    self._counts["tokens"] += sum(draft.tokens for draft in drafts)
    self._pending[run.step + self._options.delay] = [
      _Pending(*parent, problem, difficulty, self._fault(parent[0], problem, run))
      for parent, (problem, difficulty, _) in zip(parents, drafts, strict=True)
    ]
    self._ask_teacher()

  def _ask_teacher(self) -> None:
    for step, batch in self._pending.items():
      if self._teacher and step not in self._verdicts:
        problems = [variant.problem for variant in batch if not variant.fault]
        self._verdicts[step] = self._teacher.begin([*problems, *map(problem_of, self._audit(step))])

  def _audit(self, step: int) -> list[Example]:
    """Returns a training example to test the teacher on, for each of the first steps."""
    if step - self._options.delay > self._options.audits:
      return []
    random = np.random.default_rng((self._config.seed, Stream.AUDITS, step))
    return [self._originals[int(random.integers(len(self._originals)))]]

  def _take_in(self, run: Run) -> None:
    """Waits for the verdicts that are due and takes no others, so the clock decides nothing."""
    if run.step not in self._pending:
      return
    started = time.perf_counter()
    verdicts = self._verdicts.pop(run.step)()
    self._counts["wait_seconds"] += time.perf_counter() - started
    self._check_failures(verdicts)
    answered, lines = iter(verdicts), []
    for parent, parent_score, written, difficulty, fault in self._pending.pop(run.step):
      verdict = Verdict(fault, written) if fault else next(answered)
      # The teacher may have trimmed it, and a twin may have come in meanwhile.
      if verdict.outcome == "accepted":
        leaks = gives_answer(verdict.problem, self._originals[self._original_of(parent)])
        fault = "gives_answer" if leaks else self._fault(parent, verdict.problem, run)
        verdict = verdict._replace(outcome=fault or "accepted")
      line = {"parent": self._example(parent).id, "written": written, "difficulty": difficulty}
      if verdict.outcome == "accepted":
        self._variants.append((self._original_of(parent), verdict.problem, verdict.answer))
        self._accepted.add(_key(verdict.problem))
        line["example"] = self._example(self.pool.add_child(parent, parent_score, difficulty)).id
      self._counts[verdict.outcome] += 1
      lines.append(json.dumps(line | verdict._asdict()) + "\n")
    for example, verdict in zip(self._audit(run.step), answered, strict=True):
      if (right := hosts.on_first(functools.partial(agrees, verdict, example.answer))) is not None:
        self._counts["teacher_right"] = int(right)
        self._advice.see_audit(right)
    self._advice.see_variants(lines, len(self._variants))
    if self._folder:
      files.write_bytes(self._folder / f"{run.step + 1}.jsonl", "".join(lines).encode())

  def _fault(self, parent: int, problem: str, run: Run) -> str:
    if not problem:
      return "empty"
    if (key := _key(problem)) in self._given or key in self._accepted:
      return "duplicate"
    rollout, original = self._config.rollout, self._originals[self._original_of(parent)]
    limit = min(rollout.max_prompt_tokens, run.decoder.arch.context_length - rollout.max_new_tokens)
    return "too_long" if len(self._encode(variant_of(original, 0, problem, ""))) > limit else ""

  def _check_failures(self, verdicts: Sequence[Verdict]) -> None:
    causes = [verdict.reply for verdict in verdicts if verdict.outcome == "failed"]
    if verdicts:
      self._failures_in_a_row = (self._failures_in_a_row + 1) * (len(causes) == len(verdicts))
    if not causes:
      return
    report = f"The teacher failed on {len(causes)} of {len(verdicts)} variants: {causes[0]}"
    if self._failures_in_a_row >= (self._config.reward.patience or math.inf):
      raise UserError(
        f"{report}\nThat makes {self._failures_in_a_row} whole batches in a row. Mend it, and the "
        "same command goes on. To go on without those variants, add --config.reward.patience=0."
      )
    warn(report)

  def _original_of(self, record: int) -> int:
    return record if (place := record - len(self._originals)) < 0 else self._variants[place][0]

  def _example(self, record: int) -> Example:
    if (place := record - len(self._originals)) < 0:
      return self._originals[record]
    original, problem, answer = self._variants[place]
    return variant_of(
      self._originals[original], place + 1, problem, answer, self._options.keep_columns
    )


def _key(problem: str) -> bytes:
  """The same for problems that differ only in case, spaces, dollar signs or their last mark."""
  bare = re.sub(r"[\s$]+", "", problem).rstrip(".?").casefold()
  return hashlib.blake2b(bare.encode(errors="replace"), digest_size=12).digest()
