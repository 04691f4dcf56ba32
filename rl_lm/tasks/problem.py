"""What a task's generator yields, and the rule that puts it in a split."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

SPLITS = ("train", "validation", "test")
_SPLIT_OF_TENTH = ("train",) * 7 + ("validation",) + ("test",) * 2


class Problem(NamedTuple):
  """A prompt, its answer, and any fields that only this task has."""

  prompt: str
  answer: str
  fields: Mapping[str, Any] = {}


def split_of(key: str) -> str:
  """Returns the split of a problem, given text that is the same for all of its wordings.

  Nothing but the key decides, so no choice of counts or levels can make two splits overlap.
  """
  digest = hashlib.blake2b(key.encode(), digest_size=8).digest()
  return _SPLIT_OF_TENTH[int.from_bytes(digest, "big") % 10]
