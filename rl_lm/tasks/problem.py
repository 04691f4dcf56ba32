"""What a task's generator yields."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Problem(NamedTuple):
  """A prompt, its answer, and any fields that only this task has."""

  prompt: str
  answer: str
  fields: Mapping[str, Any] = {}
