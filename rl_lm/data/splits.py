"""Deals rows or problems into train, validation and test, by a hash of what they hold."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

SPLITS = ("train", "validation", "test")
_SPLIT_OF_TENTH = ("train",) * 7 + ("validation",) + ("test",) * 2


def split_of(key: str) -> str:
  """Returns the split of a problem, given text that is the same for all of its wordings.

  Nothing but the key decides, so no choice of counts or levels can make two splits overlap.
  """
  digest = hashlib.blake2b(key.encode(), digest_size=8).digest()
  return _SPLIT_OF_TENTH[int.from_bytes(digest, "big") % 10]


def split_of_row(fields: Mapping[str, Any]) -> str:
  """Goes by the row as it is in the file, so that no template or seed moves it to another split."""
  return split_of(json.dumps(fields, sort_keys=True, default=str))
