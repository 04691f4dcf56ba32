"""Packs episodes into rows of tokens, with one copy of each shared prompt.

A row holds responses, then prefixes, then padding. The prefix is the context less its last token,
which each response reads first. So a response of T tokens takes exactly T places, and the places
that need logits lie together at the start of the row.
"""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from rl_lm.buckets import bucket
from rl_lm.errors import UserError
from rl_lm.media.encoders import Encoders, Inputs
from rl_lm.types import NO_ID, Batch, Episode, Layout

SMALLEST_ROW = 128


@dataclasses.dataclass
class _Row:
  """Episodes by their index, under their prefix, and the tokens they take together."""

  members: dict[tuple[int, ...], list[int]] = dataclasses.field(default_factory=dict)
  size: int = 0


def pack(
  episodes: Sequence[Episode],
  weights: Sequence[float] | np.ndarray,
  row_tokens: int,
  rows: int = 1,
  together: int = 1,
  encoders: Encoders | None = None,
) -> Iterator[tuple[Batch, dict[int, tuple[int, slice]]]]:
  """Yields microbatches, each with the row and span of every episode in it, by episode index.

  Args:
    episodes: What to pack. An `advantage` column becomes `Batch.advantage`, and their attribute
      `off_policy` a column.
    weights: The loss weight of each episode's chosen tokens.
    row_tokens: The budget of a row. Only an episode that is longer by itself exceeds it.
    rows: Rows in a microbatch: one for each device along the data and fsdp axes.
    together: How many consecutive episodes, of one context, stay side by side as if they were one.
      They get consecutive ids, from a multiple of this number.
    encoders: The model's, for contexts with media.
  """
  if len(episodes) % together or any(
    episode.context != episodes[i - i % together].context for i, episode in enumerate(episodes)
  ):
    raise ValueError(f"The objective needs its episodes in runs of {together} with one prompt.")
  _check_same_columns(episodes)
  filled = _fill_rows(episodes, row_tokens, together)
  # Devices work side by side, so a spare one is better used than left with an empty row.
  while len(filled) % rows and row_tokens > SMALLEST_ROW:
    row_tokens = row_tokens * 7 // 8
    smaller = _fill_rows(episodes, row_tokens, together)
    if len(smaller) > len(filled) + -len(filled) % rows:
      break
    filled = smaller
  filled.sort(key=lambda row: -row.size)
  for start in range(0, len(filled), rows):
    yield _lay_out(filled[start : start + rows], rows, episodes, weights, encoders)


def _check_same_columns(episodes: Sequence[Episode]) -> None:
  for episode in episodes:
    if odd := sorted(episode.columns.keys() ^ episodes[0].columns.keys()):
      raise UserError(
        f"Only some episodes of the batch have the column {odd[0]!r}. Have the collector or the "
        "advantage write it for all."
      )


def _fill_rows(episodes: Sequence[Episode], row_tokens: int, together: int) -> list[_Row]:
  """First fit, largest first. A prefix is repeated only when its episodes overflow a row."""
  sharing = collections.defaultdict(list)
  for index, episode in enumerate(episodes):
    sharing[episode.context[:-1]].append(index)
  pieces: list[_Row] = []
  for prefix, indices in sharing.items():
    for index in indices[::together]:
      length = sum(len(episode.tokens) for episode in episodes[index : index + together])
      if index == indices[0] or pieces[-1].size + length > row_tokens:
        pieces.append(_Row({prefix: []}, len(prefix)))
      pieces[-1].members[prefix].extend(range(index, index + together))
      pieces[-1].size += length
  rows: list[_Row] = []
  for piece in sorted(pieces, key=lambda piece: -piece.size):
    row = next((row for row in rows if row.size + piece.size <= row_tokens), None)
    if row is None:
      rows.append(row := _Row())
    ((prefix, indices),) = piece.members.items()
    row.size += piece.size - len(prefix) * (prefix in row.members)
    row.members.setdefault(prefix, []).extend(indices)
  return rows


def _lay_out(
  rows: Sequence[_Row],
  row_count: int,
  episodes: Sequence[Episode],
  weights: Sequence[float] | np.ndarray,
  encoders: Encoders | None,
) -> tuple[Batch, dict[int, tuple[int, slice]]]:
  shape = row_count, bucket(max(row.size for row in rows), SMALLEST_ROW)
  inputs, (targets, position) = Inputs(shape, encoders), np.zeros((2, *shape), np.int32)
  episode_id, prefix_id = np.full((2, *shape), NO_ID, np.int32)
  (mask, off_policy), weight = np.zeros((2, *shape), bool), np.zeros(shape, np.float32)
  columns = {
    name: np.zeros(shape + values.shape[1:], values.dtype)
    for name, values in episodes[0].columns.items()
  }
  places: dict[int, tuple[int, slice]] = {}
  for r, row in enumerate(rows):
    end = 0
    for p, (prefix, indices) in enumerate(row.members.items()):
      for index in indices:
        episode = episodes[index]
        at = r, slice(end, end := end + len(episode.tokens))
        inputs.ids[at] = np.r_[episode.context[-1], episode.tokens[:-1]]
        targets[at], episode_id[at], prefix_id[at] = episode.tokens, len(places), p
        position[at] = len(prefix) + np.arange(len(episode.tokens))
        mask[at], weight[at] = episode.chosen, weights[index] * episode.chosen
        off_policy[at] = episode.off_policy
        for name, column in columns.items():
          column[at] = episode.columns[name]
        places[index] = at
    for p, prefix in enumerate(row.members):
      inputs.write(r, end, prefix)
      at = r, slice(end, end := end + len(prefix))
      prefix_id[at], position[at] = p, np.arange(len(prefix))
  advantage = columns.pop("advantage", np.zeros(shape, np.float32))
  columns["off_policy"] = off_policy
  layout = Layout(episode_id, prefix_id, position)
  return Batch(inputs.ids, targets, layout, mask, weight, advantage, columns, inputs.media), places
