"""Omni-RRM: a judge of responses to images, video and sound, which gives its reasons by a rubric.

After arXiv 2602.00846. docs/omni_rrm.md says what is from the paper and what is ours.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from rl_lm.config import options_of
from rl_lm.errors import UserError
from rl_lm.recipes.omni_rrm.pairs import synthetic_pairs
from rl_lm.recipes.omni_rrm.rows import RubricPair
from rl_lm.recipes.omni_rrm.synthesis import TEACHERS, Synthesis
from rl_lm.recipes.rlvr import rlvr
from rl_lm.recipes.teachers import teacher_in, unload
from rl_lm.rewards.judges import Judge
from rl_lm.rollout.seams import declares
from rl_lm.training.job import Job
from rl_lm.types import Example

_SET = "synthetic"


@declares(makes_examples=True, keeps_media=True)
def omni_rrm(
  job: Job,
  *,
  questions: str = "",
  held_out_questions: str = "",
  asking: str = "record",
  text_only: str = "",
  temperature: float = 0.7,
  response_tokens: int = 256,
  record_tokens: int = 512,
  hard_only: bool = True,
) -> dict[str, Any]:
  """Makes labelled pairs, teaches the judge their records, and trains it by GRPO on the hard ones.

  Args:
    job: Any pairs of `data.train` join the synthetic ones.
    questions: Files of prompts with media. A row may bring `response_a` and `response_b`.
    held_out_questions: Likewise, for the evaluation set `synthetic`.
    asking: Whether a teacher writes the `record`, or gives `ratings` from which one is made.
    text_only: The roles that get no media, with commas. All but `weak` are told the row's answer.
    temperature: That of `strong` and `weak`.
    response_tokens: The most that those may write.
    record_tokens: The most that a teacher may.
    hard_only: Whether RL leaves out the easy pairs.
  """
  config = job.config
  if config.data.row_function != "rubric_pair":
    raise UserError("The recipe omni_rrm needs data.row_function=rubric_pair.")
  if not (questions or job.examples):
    raise UserError("Name --config.omni_rrm.questions=FILE, or labelled pairs in data.train.")
  if held_out_questions and job.test and _SET in job.test.sets:
    raise UserError(f"data.eval names a set {_SET}, as the held-out pairs are. Rename it.")
  pairs, models = RubricPair(**options_of(config, "rubric_pair")), {}

  def model(role: str) -> Judge:
    if role not in models:
      rates = role in TEACHERS and asking == "ratings"
      models[role] = teacher_in(config, role, "probabilities" if rates else "generate")
    return models[role]

  blind = [role.strip() for role in text_only.split(",") if role.strip()]
  limits = temperature, response_tokens, record_tokens
  synthesis = Synthesis(model, asking, blind, *limits, pairs.reasoning_first)
  asked = {"train": _read(job, questions, "train"), "test": _read(job, held_out_questions, "test")}
  train, test = synthetic_pairs(job, synthesis, pairs, asked)
  for used in models.values():
    unload(used)

  train = [*job.examples, *job.fitting("the synthetic pairs", train)]
  shown = [*job.demonstrations] if config.supervised.data else train
  shown = [dataclasses.replace(e, answer=e.fields["record"]) for e in shown if e.fields["record"]]
  if config.supervised.steps and not shown:
    raise UserError("No pair has a `record` to learn. Give some, or set supervised.steps=0.")
  if not (hard := [e for e in train if not (hard_only and e.fields["level"] == "easy")]):
    raise UserError(
      f"None of the {len(train)} pairs is hard. Raise rubric_pair.hard_margin, or set "
      "omni_rrm.hard_only=False."
    )
  tester = job.test_with({_SET: test[: config.eval.max_examples or None]} if test else {})
  job = dataclasses.replace(job, examples=hard, demonstrations=shown, test=tester)
  return rlvr(dataclasses.replace(job, method=job.method_on(hard)))


def _read(job: Job, source: str, split: str) -> Sequence[Example]:
  """Every file is decoded now, so that a damaged one costs no teacher's time."""
  return job.fitting(source, [*job.read_prompts(source, split)]) if source else []
