"""Collectors that sample nothing: they replay pairs of given responses, to train on or to rank."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
from absl import logging
from ml_collections import ConfigDict

from rl_lm import hosts
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.data.pairs import pair_of
from rl_lm.errors import UserError
from rl_lm.objectives.preferences import bradley_terry_objective
from rl_lm.programs import build_once
from rl_lm.rewards.reward_model import scored_texts
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.rollout.seams import Collector, Handle, declares
from rl_lm.types import Episode, Example, Group, Outcome, Score

# A recipe that sampled a pair puts the chosen and the rejected token ids in this field.
SAMPLED_IDS = "rl_lm/sampled_ids"
# To read all of a large set would tokenize its prompts.
_CHECKED_AT_START = 1000
_OUTCOME_BY_SIGN = {1: Outcome.CORRECT, 0: Outcome.ABSTAIN, -1: Outcome.WRONG}


@declares(reads_pairs=True)
def pairs(collect: GroupCollector, *, config: ConfigDict) -> Collector:
  """Makes each example a group of its chosen and its rejected response, scored p and 1 - p."""
  encode, name = _encoder("rollout.collector", collect), config.advantage.name
  if config.objective.name == "policy":
    raise ValueError("pairs needs an objective.name that reads pairs: dpo, ipo or bradley_terry.")
  if name != "dr_grpo" and ":" not in name:
    raise ValueError(f"advantage.name={name} would distort the pairs' labels. Set it to dr_grpo.")
  if config.rollout.temperature != 1 and not _has_score_head(config):
    raise ValueError(
      "pairs are not sampled, so rollout.temperature would only distort their log-probs. Set it "
      "to 1, and eval.temperature to what you want for --mode=sample."
    )

  def replay(examples: Sequence[Example], run: Handle) -> list[Group]:
    return [_group(example, encode, config, run) for example in examples]

  vars(replay).update(check_examples=check_pairs)
  return replay


@declares(reads_pairs=True, only_evaluates=True)
def compare_pairs(
  collect: GroupCollector, *, config: ConfigDict, workdir: Workdir | None = None
) -> Collector:
  """Has the model pick one response of each pair. That is the group's only episode.

  The pick is correct if it is the chosen one. Equal scores, as a policy gives while it is its own
  reference, count as abstaining and earn 1/2. Pairs whose label is a tie are left out.
  """
  encode = _encoder("eval.collector", collect)

  def compare(examples: Sequence[Example], run: Handle) -> list[Group]:
    if workdir and not workdir.is_before_rl and not run.params.keys() & {"reference", "heads"}:
      raise UserError(
        "This model has no reference and no score head, so it would rank all pairs equal. An "
        "exported policy has neither: pass the run's --workdir and no other model.name."
      )
    groups = [_group(example, encode, config, run) for example in decided(examples)]
    scores = _scores(list(itertools.chain(*groups)), config, run).reshape(-1, 2)
    return [[_pick(group, *own)] for group, own in zip(groups, scores.tolist(), strict=True)]

  return compare


def check_pairs(examples: Sequence[Example]) -> None:
  """Raises a `UserError` if the first examples are not pairs, before any weights are loaded."""
  for example in itertools.islice(examples, _CHECKED_AT_START):
    pair_of(example)


def decided(examples: Sequence[Example]) -> list[Example]:
  """Returns the pairs in which one response is labelled better."""
  kept = [example for example in examples if pair_of(example).probability > 0.5]
  if not kept:
    raise UserError(f"All {len(examples)} held-out pairs are labelled as ties. Give others.")
  if len(kept) < len(examples) and hosts.is_first():
    tied = len(examples) - len(kept)
    logging.warning("Left out %d of %d held-out pairs: their label is a tie.", tied, len(examples))
  return kept


def _encoder(key: str, collect: GroupCollector) -> PromptEncoder:
  if not isinstance(encode := getattr(collect, "encode", None), PromptEncoder):
    raise UserError(f"{key}: a collector of pairs samples nothing itself, so list it first.")
  return encode


def _has_score_head(config: ConfigDict) -> bool:
  return config.objective.name == "bradley_terry"


def _group(example: Example, encode: PromptEncoder, config: ConfigDict, run: Handle) -> Group:
  chosen, rejected, p = pair_of(example)
  if _has_score_head(config):
    if encode.encoders and encode.encoders.widths:
      raise UserError(
        "A reward model reads text alone, but this model reads media. Name a model of text, or "
        "train a judge with --config=omni_rrm."
      )
    texts = [(example, chosen), (example, rejected)]
    episodes = scored_texts(texts, encode.tokenizer, encode.chat, encode.tokenizer.pad_id)
  else:
    both = chosen, rejected
    ids = example.fields.get(SAMPLED_IDS) or [encode.response(example, text) for text in both]
    episodes = [
      Episode.given(example, encode(example), *own) for own in zip(ids, both, strict=True)
    ]
  return [
    dataclasses.replace(episode, version=run.version, score=Score(total))
    for episode, total in zip(episodes, (p, 1 - p), strict=True)
  ]


def _scores(episodes: Sequence[Episode], config: ConfigDict, run: Handle) -> np.ndarray:
  """Returns what the objective ranks by. Before training, the head and the log-ratios are 0."""
  if _has_score_head(config) and "heads" in run.params:
    model = "reward" if "reward" in run.params else "policy"
    values = run.outputs(episodes, build_once(bradley_terry_objective), model)["value"]
    return np.array([own[-1] for own in values])
  if "reference" not in run.params:
    return np.zeros(len(episodes))
  per_token = config.objective.name == "ipo" and config.get("ipo", {}).get("per_token", True)
  both = zip(run.logprobs(episodes), run.logprobs(episodes, "reference"), strict=True)
  return np.array([(np.mean if per_token else np.sum)(new - old) for new, old in both])


def _pick(group: Group, chosen: float, rejected: float) -> Episode:
  if not np.isfinite(chosen - rejected):
    return dataclasses.replace(group[0], score=Score(None, error="A score is not finite."))
  sign = int(np.sign(chosen - rejected))
  score = Score((1 + sign) / 2, {"chosen": chosen, "rejected": rejected}, _OUTCOME_BY_SIGN[sign])
  example = dataclasses.replace(group[0].example, answer=group[0].text)
  return dataclasses.replace(group[sign < 0], example=example, score=score)
