"""GR2's stages in order: semantic IDs, traces, mid-training, weighted SFT and DAPO."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from rl_lm.checkpoints import files
from rl_lm.data.store import Examples
from rl_lm.errors import UserError
from rl_lm.options import check_at_least, check_within
from rl_lm.programs import build_once
from rl_lm.recipes.gr2 import traces
from rl_lm.recipes.gr2.lists import RankedLists
from rl_lm.recipes.gr2.mid_training import lessons, mid_train
from rl_lm.recipes.gr2.semantic_ids import IdTokens, ids_of_run
from rl_lm.recipes.gr2.teacher import Teacher
from rl_lm.recipes.parts import draw, read_traces
from rl_lm.recipes.teachers import identity_keys, teacher_in
from rl_lm.retrieval.corpus import read_corpus
from rl_lm.rewards.judges.cache import fingerprint
from rl_lm.rollout.seeds import Stream
from rl_lm.training.job import Job
from rl_lm.training.rl import train_rl
from rl_lm.training.supervised import train_supervised
from rl_lm.types import Example


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gr2:
  """The recipe. Each stage goes on from its own files if the run is stopped.

  Attributes:
    every_position: Whether every item of a training history is a target, and not just each row's.
    mid_steps: Of mid-training, which has the supervised stage's batch size and optimizer.
    mid_learning_rate: Its rate.
    plain_text: Documents to mix into it, so that the model keeps its language.
    traces: For how many lists the teacher is asked.
    targeted_share: Of those, the ones for which it is told the target.
    tries: How often it may be asked, until its first choice is the target.
    temperature: The teacher's.
    reason_tokens: About how much it may write before its ranking.
    hints: What it should know of the domain.
    reason_weight: The loss on a rationale's token, where a ranking's has 1.
  """

  every_position: bool = True
  mid_steps: int = 1000
  mid_learning_rate: float = 3e-4
  plain_text: str = ""
  traces: int = 1024
  targeted_share: float = 0.0
  tries: int = 8
  temperature: float = 0.7
  reason_tokens: int = 96
  hints: str = ""
  reason_weight: float = 0.5

  warm_start_keys = (
    *("gr2.", "ranked_lists.", "semantic_ids.", "rollout.max_new_tokens"),
    *identity_keys("teacher"),
  )

  def __post_init__(self) -> None:
    check_at_least(1, "gr2", traces=self.traces, tries=self.tries, reason_tokens=self.reason_tokens)
    check_within(0, 1, "gr2", targeted_share=self.targeted_share)
    check_at_least(0, "gr2", **{k: x for k, x in vars(self).items() if not isinstance(x, str)})

  def __call__(self, job: Job) -> dict[str, Any]:
    config, lists = job.config, RankedLists.of(job.config)
    if not job.card.tokenizer.backend.get_vocab().keys() >= set(IdTokens(config=config)):
      raise UserError("The model lacks the tokens of the IDs. Set model.new_tokens=semantic_ids.")
    if "semantic_prompts" not in config.eval.collector:
      raise UserError("Test prompts would have no IDs. Set eval.collector=semantic_prompts.")
    rl = job.stage("rl", config.rl.steps)
    # Their mistakes should not wait for the IDs.
    texts = [] if rl.started else self._plain_texts()
    teacher = None if job.workdir.has_checkpoint else self._teacher(job)
    _keep_digest(job, "data.train's histories", lists.histories)
    ids = ids_of_run(config, job.workdir, lists.catalog, lists.histories)
    examples, retrieved = job.examples, (e.fields.get("retrieved") for e in job.examples)
    if self.every_position and not config.data.filter and all(retrieved):
      examples = job.fitting("data.train", Examples(lists.at_every_position()))
    examples = Examples(lists.with_ids(example, ids) for example in examples)
    if not rl.started:
      _keep_digest(job, "gr2.plain_text", texts)
      self._warm_start(job, lists, ids, texts, self._traces(job, teacher, lists, ids, examples))
      job.evaluate_before()
    train_rl(job.run, rl, job.method_on(examples), config)
    return job.finish()

  def _plain_texts(self) -> list[str]:
    documents = read_corpus(self.plain_text) if self.plain_text and self.mid_steps else []
    return [document.contents for document in documents if document.contents]

  def _teacher(self, job: Job) -> Teacher | None:
    if job.config.supervised.target_field or not job.config.supervised.steps:
      traces.check_traces(job.demonstrations)
      return None
    judge = teacher_in(job.config, "teacher", "generate")
    return Teacher(judge, self.tries, self.temperature, self.reason_tokens, self.hints)

  def _traces(
    self,
    job: Job,
    teacher: Teacher | None,
    lists: RankedLists,
    ids: Sequence[str],
    examples: Sequence[Example],
  ) -> Sequence[Example]:
    """They come before any checkpoint, so that a teacher that fails can still be changed."""
    supervised = job.config.supervised
    if supervised.target_field or not supervised.steps:
      return [lists.with_ids(example, ids) for example in job.demonstrations]
    if teacher:
      pool = job.demonstrations if supervised.data else examples
      drawn = [lists.with_ids(e, ids) for e in draw(pool, self.traces, job.run.seed, Stream.TRACES)]
      traces.write_traces(job, teacher, lists, ids, drawn, self.targeted_share)
    return read_traces(job.workdir.path / traces.FOLDER / "traces.jsonl", "training")

  def _warm_start(
    self,
    job: Job,
    lists: RankedLists,
    ids: Sequence[str],
    texts: Sequence[str],
    shown: Sequence[Example],
  ) -> None:
    run, size = job.run, job.config.supervised.batch_size
    mid = job.stage("mid_training", self.mid_steps)
    supervised = job.stage("supervised", job.config.supervised.steps)
    if not (mid.started or supervised.started):
      run.params["policy"] = job.initial_params()
    if mid.steps and not supervised.started:
      taught = lessons(lists, ids, texts, mid.steps * size, run.seed)
      mid_train(job, mid, taught, self.mid_learning_rate)
    if supervised.steps:
      demonstrate = functools.partial(traces.weighted_demonstration, encode=job.encode)
      objective = build_once(traces.trace_objective, reason_weight=self.reason_weight)
      optimizer = job.supervised_optimizer
      train_supervised(run, supervised, shown, job.encode, optimizer, size, demonstrate, objective)


def _keep_digest(job: Job, name: str, contents: Any) -> None:
  """The workdir's own guards see only the rows that became lists."""
  path, digest = job.workdir.path / "gr2_inputs.json", fingerprint(contents)[:16]
  kept = files.read_json(path) if files.exists(path) else {}
  if job.workdir.has_checkpoint and kept.get(name, digest) != digest:
    raise UserError(
      f"{job.workdir.path} holds a run that began before {name} changed. Resume it as it was "
      "started, or choose a new workdir."
    )
  files.write_json(path, kept | {name: digest})
