"""Drops and counts the prompts and pairs that are too long. Cutting would break a template."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from absl import logging

from rl_lm.data.pairs import is_pair
from rl_lm.data.store import Examples
from rl_lm.errors import UserError
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.types import Example

# Tokenizing this many prompts takes seconds, and a million would take minutes.
_MEASURED_AT_START = 10_000
_SAMPLE = 1000
_LONGEST_TOKEN_BYTES = 256
_LIMIT = "rollout.max_prompt_tokens, or the model's context less rollout.max_new_tokens"


def fitting(
  name: str, examples: Sequence[Example], encode: PromptEncoder, limit: int, response_limit: int = 0
) -> Sequence[Example]:
  """Returns the examples whose prompts have at most `limit` tokens.

  If `response_limit` is given, each response of a pair may have at most that many.

  A large training set, which comes as `Examples`, may be measured as it is drawn from. A list,
  such as an evaluation set, is always measured now.
  """
  if not examples:
    return examples
  encode.warn_of_misfit(examples[0])
  if response_limit and is_pair(examples[0]):
    examples = _short_pairs(name, examples, encode, response_limit)
  doubtful: Sequence[int] = range(len(examples))
  if isinstance(examples, Examples) and len(examples) > _MEASURED_AT_START:
    doubtful = list(itertools.islice(_doubtful(examples, encode, limit), _MEASURED_AT_START + 1))
    if len(doubtful) > _MEASURED_AT_START:
      return _MeasuredWhenDrawn(name, examples, encode, limit)
  lengths = {index: _length(examples[index], encode, limit) for index in doubtful}
  over = {index for index, length in lengths.items() if not 0 < length <= limit}
  if len(over) == len(examples):
    raise _none_fit(f"of {name}", min(lengths.values()), limit)
  if not over:
    return examples
  logging.warning(
    "Dropped %d of the %d prompts of %s, starting with %s: longer than %d tokens (%s).",
    *(len(over), len(examples), name, examples[min(over)].id, limit, _LIMIT),
  )
  return _without(examples, over)


def long_pairs(examples: Sequence[Example], encode: PromptEncoder, limit: int) -> set[int]:
  """Returns the places of the pairs in which a response has more than `limit` tokens.

  Only a response with more bytes than the limit has tokens is tokenized.
  """
  count = encode.tokenizer.encode
  room = limit - (len(encode.response(Example("a probe", "x"), "x")) - len(count("x")))

  def fits(text: str) -> bool:
    size = len(text.encode(errors="replace"))
    return size < room or (size <= room * _LONGEST_TOKEN_BYTES and len(count(text)) <= room)

  return {
    index
    for index, example in enumerate(examples)
    if is_pair(example) and not all(fits(example.fields[side]) for side in ("chosen", "rejected"))
  }


def _short_pairs(
  name: str, examples: Sequence[Example], encode: PromptEncoder, limit: int
) -> Sequence[Example]:
  over = long_pairs(examples, encode, limit)
  if len(over) == len(examples):
    raise UserError(
      f"Every pair of {name} has a response longer than {limit} tokens. Raise "
      "rollout.max_new_tokens."
    )
  if over:
    logging.warning(
      "Dropped %d of the %d pairs of %s, starting with %s: a response is longer than %d tokens "
      "(rollout.max_new_tokens).",
      *(len(over), len(examples), name, examples[min(over)].id, limit),
    )
  return _without(examples, over)


def _without(examples: Sequence[Example], places: set[int]) -> Sequence[Example]:
  if isinstance(examples, Examples):
    return examples.without(places)
  return [example for index, example in enumerate(examples) if index not in places]


def _doubtful(examples: Examples, encode: PromptEncoder, limit: int) -> Iterator[int]:
  """Yields the places of the prompts that may not fit, given that a token is a byte or more.

  The first chat with each order of roles is among them, since a template may refuse that order.
  """
  probes = [Example("a probe", "x"), Example("a probe", [{"role": "user", "content": "x"}])]
  per_text, per_message = (len(encode(probe)) for probe in probes)
  orders = set()
  for index, example in enumerate(examples):
    if isinstance(example.prompt, str):
      sure = _size(example) + per_text <= limit
    else:
      roles = tuple([message["role"] for message in example.prompt])
      sure = roles in orders and _size(example) + per_message * len(roles) <= limit
      orders.add(roles)
    if example.media or not sure:
      yield index


class _MeasuredWhenDrawn(Sequence[Example]):
  """Gives another example in place of each that turns out too long.

  The stand-in depends only on the place asked for, so any prompt source resumes exactly.
  """

  def __init__(self, name: str, examples: Examples, encode: PromptEncoder, limit: int) -> None:
    self._name, self._examples, self._encode, self._limit = name, examples, encode, limit
    self.unmeasured = examples  # For a pass over every prompt that should not tokenize them.
    self._dropped: set[int] = set()
    sample = np.random.default_rng(0).choice(len(examples), min(_SAMPLE, len(examples)), False)
    lengths = [_length(examples[index], encode, limit) for index in sample.tolist()]
    if min(lengths) > limit:
      raise _none_fit(f"in a sample of {len(sample)} from {name}", min(lengths), limit)
    if over := sum(length > limit for length in lengths):
      logging.warning(
        "In a sample of %d of the %d prompts of %s, %d are longer than %d tokens (%s). Such "
        "prompts are dropped and counted as they come up.",
        *(len(sample), len(examples), name, over, limit, _LIMIT),
      )

  def __len__(self) -> int:
    return len(self._examples)

  def __getitem__(self, index: Any) -> Any:
    if isinstance(index, slice):
      return [self[place] for place in range(len(self))[index]]
    index = range(len(self))[index]
    if self._fits(example := self._examples[index]):
      return example
    self._count(index)
    random = np.random.default_rng(index)
    while not self._fits(example):
      example = self._examples[int(random.integers(len(self)))]
    return example

  def _fits(self, example: Example) -> bool:
    try:
      return 0 < _length(example, self._encode, self._limit) <= self._limit
    except UserError as error:  # To stop now would end the run, for its data may not change.
      logging.warning("%s", error)
      return False

  def _count(self, index: int) -> None:
    if index not in self._dropped:
      self._dropped.add(index)
      if len(self._dropped).bit_count() == 1:
        logging.warning(
          "Dropped %d prompts of %s so far, the latest %s: longer than %d tokens.",
          *(len(self._dropped), self._name, self._examples[index].id, self._limit),
        )


def _size(example: Example) -> int:
  return len(str(example.prompt).encode(errors="replace"))


def _length(example: Example, encode: PromptEncoder, limit: int) -> int:
  """Returns the count of tokens, or a bound below it if the prompt is far too long to tokenize."""
  at_least = _size(example) // _LONGEST_TOKEN_BYTES
  if at_least > max(limit, 256):
    return at_least
  length = len(encode(example))
  match example.fields.get("prompt_parts"):
    # They may be put in another order, which would lose any tokens that this one saves at joins.
    case [*parts, str(last)] if all(isinstance(part, str) for part in parts):
      apart = sum(len(encode.tokenizer.encode(part)) for part in parts)
      return max(length, apart + len(encode(dataclasses.replace(example, prompt=last))))
  return length


def _none_fit(which: str, shortest: int, limit: int) -> UserError:
  return UserError(
    f"Every prompt {which} is longer than {limit} tokens ({_LIMIT}); even the shortest needs "
    f"{shortest}. Raise the limit."
  )
