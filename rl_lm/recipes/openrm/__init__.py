"""OpenRM: a pairwise judge that searches for evidence, trained on pairs made from documents.

After "OpenReward", arXiv 2510.24636. docs/openrm.md says what is from the paper and what is ours.
"""

import collections
import dataclasses
import functools
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
from absl import logging

from rl_lm import hosts
from rl_lm.checkpoints import files
from rl_lm.config import flatten, options_of
from rl_lm.data.splits import split_of
from rl_lm.errors import UserError, choose, suggest
from rl_lm.options import check_within
from rl_lm.recipes.openrm.rows import JudgedPair, query_for, scripted, tool_of
from rl_lm.recipes.openrm.search import Search
from rl_lm.recipes.openrm.synthesis import Draft, Synthesis
from rl_lm.recipes.parts import check_unchanged, in_parts, write_rows
from rl_lm.recipes.rlvr import rlvr
from rl_lm.recipes.teachers import check_ready, identity_keys, teacher_in, unload
from rl_lm.rewards.judges import Judge
from rl_lm.rollout.seams import declares
from rl_lm.rollout.seeds import Stream
from rl_lm.training.job import Job
from rl_lm.types import Example

FOLDER = "synthetic_pairs"
_SET = "synthetic"
_COLUMNS = ("prompt", "chosen", "rejected", "tool", "document", "kind")
_TEACHER_KEYS = identity_keys("teacher")
_EPISODE_KEYS = ("search.", "judged_pair.", "openrm.")


@declares(makes_examples=True)
def openrm(
  job: Job,
  *,
  pairs: int = 4096,
  held_out_pairs: int = 256,
  held_out: str = "test",
  altered_facts: int = 1,
  unaided: float = 0.5,
  length_ratio: float = 1.5,
  margin: float = 0.5,
  temperature: float = 0.7,
  teacher_tokens: int = 128,
  searching: float = 1.0,
) -> dict[str, Any]:
  """Makes pairs from the corpora, shows the judge some scripted episodes, and trains it by RL.

  Args:
    job: Any pairs of `data.train` join the synthetic ones.
    pairs: How many passages to try to make a training pair from.
    held_out_pairs: How many more, of other documents, for the evaluation set `synthetic`.
    held_out: Whether those are the `test` or the `validation` documents.
    altered_facts: How many facts of the right answer are changed to make a wrong one.
    unaided: The share of wrong answers that are instead written without the passage.
    length_ratio: A pair is dropped if one answer is more than so many times as long as the other.
    margin: It is also dropped unless the teacher, given the passage, finds the right answer
      likelier to be correct than the wrong one by more than this.
    temperature: The teacher's.
    teacher_tokens: The most for a question or an answer.
    searching: The share of the warm start's pairs with a tool in which it is shown being used.
  """
  config, search = job.config, job.environment
  if not isinstance(search, Search) or config.data.row_function != "judged_pair":
    raise UserError(
      "The recipe openrm needs rollout.environment=search and data.row_function=judged_pair. For "
      "a judge without tools, set search.calls=0."
    )
  if min(pairs, held_out_pairs) < 0 or not (pairs or job.examples):
    raise UserError(
      f"openrm.pairs is {pairs} and openrm.held_out_pairs is {held_out_pairs}. Neither may be "
      "below 0, and without data.train the first must be at least 1."
    )
  if 0 < config.rollout.max_turns <= search.calls:
    raise UserError(
      "rollout.max_turns leaves no turn for a verdict after search.calls. Set it to 0."
    )
  check_within(0, 1, "openrm", searching=searching)
  if held_out_pairs and job.test and _SET in job.test.sets:
    raise UserError(f"data.eval names a set {_SET}, as the held-out pairs are. Rename it.")
  choose("openrm.held_out", held_out, {"test": None, "validation": None})
  _check_tools(job, search)
  synthesis = Synthesis(altered_facts, unaided, length_ratio, margin, temperature, teacher_tokens)
  train, test = _synthetic(job, search, synthesis, {"train": pairs, held_out: held_out_pairs})

  train = [*job.fitting("the synthetic pairs", train)]
  examples, shown = [*job.examples, *train], _demonstrations(job, search, train, searching)
  tester = job.test_with({_SET: test[: config.eval.max_examples or None]} if test else {})
  job = dataclasses.replace(job, examples=examples, demonstrations=shown, test=tester)
  return rlvr(dataclasses.replace(job, method=job.method_on(examples)))


def _check_tools(job: Job, search: Search) -> None:
  for example in (*job.examples, *job.demonstrations):
    if (tool := tool_of(example)) and tool not in search.corpora:
      raise UserError(
        f"{example.id} names the tool {tool!r}, which search.corpora lacks. "
        f"{suggest(tool, search.corpora)}"
      )


def _demonstrations(
  job: Job, search: Search, synthetic: Sequence[Example], searching: float
) -> Sequence[Example]:
  """Pairs that need no search are at most half, or they would crowd the calls out."""
  warm, shown = job.config.supervised, [*job.demonstrations]
  if not (warm.data or warm.target_field):
    # The others would show a judge that states what its search did not return.
    shown += [example for example in synthetic if example.fields["evidence"]]
  if warm.steps and not shown:
    raise UserError(
      "The warm start has nothing to show: no question finds its passage, or supervised."
      "target_field is set without pairs that have it. Name supervised.data, or set "
      "supervised.steps=0."
    )
  if warm.target_field or not warm.steps:
    return shown
  named, others = ([e for e in shown if bool(tool_of(e)) == wanted] for wanted in (True, False))
  if search.calls and not named and hosts.is_first():
    logging.warning("No pair of the warm start names a `tool`, so it shows no search.")
  searches = round(searching * len(named)) if search.calls else 0
  shown = [*named, *others[: len(named) or None]]
  return [scripted(example, place < searches) for place, example in enumerate(shown)]


def _synthetic(
  job: Job, search: Search, synthesis: Synthesis, counts: dict[str, int]
) -> list[list[Example]]:
  """Returns the pairs of each split, and writes them. Saved parts need no teacher."""
  config, folder = job.config, job.workdir.path / FOLDER
  keys = {key: x for key, x in flatten(config) if key.startswith(_TEACHER_KEYS + _EPISODE_KEYS)}
  final = job.workdir.has_checkpoint
  check_unchanged(folder / "inputs.json", keys | {"the corpora's contents": search.digest}, final)
  settings = [dataclasses.asdict(synthesis), [keys.get(key) for key in _TEACHER_KEYS]]
  teacher = functools.cache(functools.partial(_teacher, job))
  place, sets = JudgedPair(**options_of(config, "judged_pair")).placed, []

  def write(given: Sequence[Draft]) -> list[Draft]:
    return synthesis(teacher(), given)

  for split, count in counts.items():
    given = draw_passages(search, split, count, config.seed)
    drafts = in_parts(folder, "the teacher", settings, given, write, final)
    rows = [_row(draft, search) for draft in drafts if "dropped" not in draft]
    if count:
      write_rows(folder / f"{split}.jsonl", rows)
      files.write_json(folder / f"{split}_summary.json", summary := _summary(drafts, rows))
      if split == "train" and not rows:
        raise UserError(
          f"No training pair could be made: {summary}. {folder / 'parts'} has the teacher's "
          "texts. Name a stronger teacher.model, give more documents, or loosen openrm.margin "
          "and openrm.length_ratio."
        )
      if 2 * len(rows) <= len(given) and hosts.is_first():
        logging.warning("Few %s pairs could be made: %s", split, summary)
    sets.append(
      [
        Example(f"{FOLDER}/{split}.jsonl:{line}", row["prompt"], row["answer"], row)
        for line, row in enumerate(map(place, rows), 1)
      ]
    )
  if teacher.cache_info().currsize:
    unload(teacher())
  return sets


def _row(draft: Draft, search: Search) -> dict[str, Any]:
  """It has `evidence`, the right answer, only if a search for the question finds its passage."""
  hits = search.retrieved(draft["tool"], query_for(draft["prompt"]))
  found = any(hit.contents == draft["passage"] for hit in hits)
  return {name: draft[name] for name in _COLUMNS} | {"evidence": draft["chosen"] if found else ""}


def draw_passages(search: Search, split: str, count: int, seed: int) -> list[Draft]:
  """Draws from the split's documents, without repeats. The corpora take turns while they last."""
  ranked, everything = [], (p for passages in search.corpora.values() for p in passages)
  # A text under two ids must not be both trained on and held out.
  trained = {p.contents for p in everything if split != "train" and split_of(p.id) == "train"}
  for number, (tool, passages) in enumerate(search.corpora.items()):
    order = np.random.default_rng((seed, Stream.PASSAGES, number)).permutation(len(passages))
    own = (i for i in map(int, order) if split_of(passages[i].id) == split)
    own = (i for i in own if passages[i].contents not in trained)
    for rank, index in zip(range(count), own, strict=False):
      draft = {"tool": tool, "document": passages[index].id, "passage": passages[index].contents}
      ranked.append((rank, number, draft | {"seed": [seed, Stream.SYNTHESIS, number, index]}))
  return [draft for *_, draft in sorted(ranked)[:count]]


def _teacher(job: Job) -> Judge:
  teacher = teacher_in(job.config, "teacher", "generate", "probabilities")
  check_ready(teacher)
  return teacher


def _summary(drafts: Sequence[Draft], rows: Sequence[dict[str, Any]]) -> dict[str, float]:
  """`longer_wins` is the accuracy of a judge that only compares lengths."""
  fates = collections.Counter(draft.get("dropped", "kept") for draft in drafts)
  counts = {"passages": len(drafts), "kept": 0, **fates}
  if not rows:
    return {**counts}
  gaps = [len(row["chosen"]) - len(row["rejected"]) for row in rows]
  found = statistics.fmean(bool(row["evidence"]) for row in rows)
  return {**counts, "found": found, "longer_wins": statistics.fmean((np.sign(gaps) + 1) / 2)}
