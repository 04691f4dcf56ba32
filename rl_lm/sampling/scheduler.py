"""Decides which requests are in the decode batch. It counts tokens and never reads the clock."""

import collections
from collections.abc import Sequence

import numpy as np

from rl_lm.buckets import round_up
from rl_lm.sampling.logits import SamplingParams
from rl_lm.sampling.rows import Request, Row
from rl_lm.sampling.steps import RowInputs
from rl_lm.types import NO_ID

# Decode steps between visits to the host, which looks for stop strings and refills the batch.
STEPS = 16

# Below this, a step's time is that of reading the weights.
_FEWEST_ROWS = 4

# Each length is another program to compile, and below this one attention costs little.
_SHORTEST_CACHE = 256


class Scheduler:
  """Fills a free row with the next request, and shrinks the batch once none is waiting.

  Attributes:
    rows: The decode batch. None marks a free row.
    slots: How many prompts can be held at once.
    cache_length: How many response tokens each row has room for.
  """

  def __init__(
    self,
    requests: Sequence[Request],
    sampling: SamplingParams,
    max_rows: int,
    devices: int,
    usual_rows: int = 0,
  ) -> None:
    self._requests, self._sampling, self._devices = requests, sampling, devices
    count = len(requests)
    if padded := count < usual_rows:
      count = min(2 ** (count - 1).bit_length(), usual_rows)
    self.rows: list[Row | None] = [None] * round_up(min(count, max_rows), devices)
    sharing = collections.defaultdict(list)
    for index, request in enumerate(requests):
      sharing[request.prompt].append(index)
    # The usual group size, so that a prompt that happens to come twice changes no shape.
    sizes = collections.Counter(sorted(len(indices) for indices in sharing.values()))
    self._width = sizes.most_common(1)[0][0]
    self._waiting = collections.deque(
      (rank % self._width, index)
      for indices in sharing.values()
      for rank, index in enumerate(indices)
    )
    groups = sum(rank == 0 for rank, _ in self._waiting)
    if padded:
      groups = max(groups, count // self._width)
    # Twice what a full batch needs, since one slow row holds on to its group's slot.
    slots = min(groups, len(self.rows) + 1, 2 * -(-len(self.rows) // self._width))
    self.slots = round_up(slots, devices)
    self._open_slot = 0
    self.cache_length = min(_SHORTEST_CACHE, sampling.max_new_tokens)

  @property
  def busy(self) -> bool:
    """Whether any request is unanswered."""
    return bool(self._waiting) or any(self.rows)

  def release(self) -> list[Row]:
    """Frees the places of the rows that have ended, and returns those rows."""
    ended = [row for row in self.rows if row and row.done]
    self.rows = [None if row and row.done else row for row in self.rows]
    return ended

  def skip_to_next_reply(self) -> bool:
    """If every row awaits a reply, takes those that are due first. Returns whether it did."""
    rows = [row for row in self.rows if row]
    left = [row.awaited.steps for row in rows if row.awaited]
    if stalled := len(left) == len(rows):
      for row in rows:
        row.wait(min(left))
    return stalled

  def admit(self) -> dict[int, tuple[int, ...]]:
    """Moves waiting requests into free rows. Returns the prefixes to compute, by slot."""
    free_slots = sorted(set(range(self.slots)) - {row.slot for row in self.rows if row})
    prefixes = {}
    # A group's rows go to different devices, so that the devices run out of work together.
    in_turn = np.arange(len(self.rows)).reshape(self._devices, -1).T.ravel().tolist()
    for place in [place for place in in_turn if not self.rows[place]][: len(self._waiting)]:
      rank, index = self._waiting[0]
      if rank == 0:
        if not free_slots:
          break
        self._open_slot = free_slots[0]
        prefixes[self._open_slot] = self._requests[index].prompt[:-1]
      if self._open_slot in free_slots:
        free_slots.remove(self._open_slot)
      self._waiting.popleft()
      self.rows[place] = Row(index, self._requests[index], self._sampling, self._open_slot, rank)
    return prefixes

  def shrink(self) -> np.ndarray | None:
    """Drops free rows if a smaller batch holds the others, and returns the places it kept.

    Every row stays on its device, so the busiest one decides.
    """
    size = len(self.rows)
    free = np.reshape([row is None for row in self.rows], (self._devices, -1))
    while (~free).sum(1).max() * self._devices <= (smaller := self._next_size(size)) > 0:
      size = smaller
    if size == len(self.rows):
      return None
    kept = np.argsort(free, axis=1, kind="stable")[:, : size // self._devices]
    kept = (kept + np.arange(0, free.size, free.shape[1])[:, None]).ravel()
    self.rows = [self.rows[place] for place in kept]
    return kept.astype(np.int32)

  def grow(self) -> bool:
    """Doubles the cache's length if a row could outgrow it, and returns whether it did."""
    limit = self._sampling.max_new_tokens
    needed = min(max(len(row.tokens) for row in self.rows if row) + STEPS, limit)
    if needed <= self.cache_length:
      return False
    self.cache_length = min(2 * self.cache_length, limit)
    return True

  def inputs(self) -> RowInputs:
    """Describes the batch to the device."""
    count = len(self.rows)
    token, length, slot, rank, prefix_length = np.zeros((5, count), np.int32)
    members = np.zeros((self.slots, self._width), np.int32)
    forced = np.full((STEPS, count), NO_ID, np.int32)
    uniforms = np.zeros((STEPS, count, 2), np.float32)
    for place, row in enumerate(self.rows):
      if row:
        token[place], length[place] = row.next_input, len(row.tokens)
        slot[place], rank[place], members[row.slot, row.rank] = row.slot, row.rank, place
        prefix_length[place] = len(row.request.prompt) - 1
        tokens, numbers = row.upcoming(STEPS)
        forced[: len(tokens), place], uniforms[: len(tokens), place] = tokens, numbers
    live = np.array([row is not None and not row.awaited for row in self.rows])
    pause_at = live.sum() * 3 // 4 if self._waiting else self._next_size(count)
    if pause_at >= live.sum():  # Few enough are left, but too many of them on one device.
      pause_at = 0
    return RowInputs(
      token, length, live, slot, rank, prefix_length, members, forced, uniforms, np.array(pause_at)
    )

  def _next_size(self, size: int) -> int:
    return 0 if self._waiting else self.smaller_size(size)

  def smaller_size(self, size: int) -> int:
    """Returns the batch size after `size`, or 0 where another program would not pay."""
    if size <= _FEWEST_ROWS or self._sampling.max_new_tokens <= STEPS:
      return 0
    smaller = round_up(2 ** ((size - 1).bit_length() - 1), self._devices)
    return smaller if smaller < size else 0
