"""Finds the translation in a response."""

import json
import re

from rl_lm.recipes.homura.rows import JSON_KEY, Line
from rl_lm.types import Episode

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)


def translation_of(episode: Episode) -> str:
  """Returns it, or nothing if the response is cut off or breaks the format."""
  text = episode.text.rpartition("</think>")[2].strip()
  if Line.of(episode.example).output_format == "plain":
    return "" if episode.truncated else text
  try:
    found = json.loads(fenced[1] if (fenced := _FENCED.fullmatch(text)) else text)
  except (ValueError, RecursionError):
    return ""
  found = found.get(JSON_KEY) if isinstance(found, dict) else None
  # JSON can spell half a surrogate pair, which no tokenizer takes.
  return found.strip().encode(errors="replace").decode() if isinstance(found, str) else ""
