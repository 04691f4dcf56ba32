"""Finds the translation in a response, and tells whether it is in the target language."""

import json
import re

from rl_lm.recipes.homura.rows import JSON_KEY, Line
from rl_lm.recipes.homura.syllables import HAN, LANGUAGES, words_of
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


def is_translated(line: Line, translation: str) -> bool:
  """False for the wrong script, or if over two thirds of the words are the source's own.

  Words that the reference has too, such as names, are not held against it.
  """
  has_han = bool(HAN.search(translation))
  if line.target_language == "zh" and has_han:
    return True
  if has_han and line.target_language in LANGUAGES:
    return False
  words, kept = words_of(translation), set(words_of(line.reference))
  if line.target_language == "zh":
    return bool(line.reference) and not HAN.search(line.reference)
  copied = set(words_of(line.source)) - kept
  return 3 * sum(word in copied for word in words) <= 2 * len(words)
