"""Prompted expansion by another model than the policy, such as a large one behind a server."""

import dataclasses
from collections.abc import Sequence

from absl import logging
from ml_collections import ConfigDict

from rl_lm import hosts
from rl_lm.errors import UserError
from rl_lm.recipes.teachers import teacher_in
from rl_lm.rewards.judges import Failure, Reply
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.rollout.seams import Collector, Handle
from rl_lm.types import Episode, Example, Group, Score


def outside_writer(collect: Collector, *, config: ConfigDict) -> Collector:
  """An evaluation's collector, in which the model of the section `writer` gives the responses."""
  if not (isinstance(collect, GroupCollector) and isinstance(collect.encode, PromptEncoder)):
    raise UserError("outside_writer must come first in eval.collector.")
  writer = teacher_in(config, "writer", "generate")
  encode, sampling = collect.encode, collect.sampling
  size, reward = collect.group_size, collect.reward

  def collect_outside(examples: Sequence[Example], run: Handle) -> list[Group]:
    if any(example.media for example in examples):
      raise UserError("outside_writer is given text alone, but these prompts have media.")
    if run.step:
      logging.warning("This evaluates the writer, and not the trained policy. See eval.collector.")
    replies = hosts.on_first(
      lambda: writer.generate(
        [encode.as_chat(example.prompt) for example in examples for _ in range(size)],
        max_new_tokens=sampling.max_new_tokens,
        temperature=sampling.temperature,
        seeds=[(run.seed, place) for place in range(len(examples) * size)],
        stop=sampling.stop_strings,
      )
    )
    episodes = [_episode(examples[place // size], reply) for place, reply in enumerate(replies)]
    failed = [isinstance(reply, Failure) for reply in replies]
    if reward:
      written = [[e] for e, fails in zip(episodes, failed, strict=True) if not fails]
      scored = iter(run.score(reward, written, len(written)))
      episodes = [
        e if fails else next(scored)[0] for e, fails in zip(episodes, failed, strict=True)
      ]
    elif any(failed):  # With no scores to count it among, it would pass for an empty passage.
      raise UserError(episodes[failed.index(True)].score.error)
    return [episodes[start : start + size] for start in range(0, len(episodes), size)]

  return collect_outside


def _episode(example: Example, reply: Reply | Failure) -> Episode:
  episode = Episode.given(example, (), ())
  if isinstance(reply, Failure):
    return dataclasses.replace(
      episode, score=Score(None, error=f"The writer failed: {reply.cause}")
    )
  return dataclasses.replace(episode, text=reply.text, truncated=reply.truncated)
