"""Tells whether a text is in the language that it should be in."""

import functools
import unicodedata
from typing import Any

from rl_lm.extras import library
from rl_lm.recipes.homura.rows import Line
from rl_lm.recipes.homura.syllables import HAN, LANGUAGES, words_of

_ALPHABETIC = ("en", "de", "es")
_SURE, _FEWEST_WORDS = 0.9, 3


def is_translated(line: Line, translation: str) -> bool:
  """False for another script or language, for emoji or signs, or for mostly the source's words.

  What the reference has too, such as a name, is not held against it.
  """
  known, target = set(line.source + line.reference + "°+="), line.target_language
  if any(unicodedata.category(x) in ("So", "Sm") and x not in known for x in translation):
    return False  # It would carry meaning at no cost in syllables.
  words, kept = words_of(translation), set(words_of(line.reference))
  own = [word for word in words if word not in kept]
  if target == "zh":
    return all(map(_is_latin, own)) and len(HAN.findall(translation)) >= len(own)
  if target in LANGUAGES and (HAN.search(translation) or not all(map(_is_latin, own))):
    return False
  if own and is_another_language(translation, target):
    return False
  copied = set(words_of(line.source))
  return 3 * sum(word in copied for word in own) <= 2 * len(words)


def is_another_language(text: str, language: str) -> bool:
  """Whether text that should be English, German or Spanish is surely another of the three."""
  if language not in _ALPHABETIC or len(words_of(text)) < _FEWEST_WORDS:
    return False
  found, chance = _identifier().classify(text)
  return found != language and chance > _SURE


def _is_latin(word: str) -> bool:
  letters = filter(str.isalpha, unicodedata.normalize("NFKD", word))
  return all(unicodedata.name(letter, "").startswith("LATIN") for letter in letters)


@functools.cache
def _identifier() -> Any:
  langid = library("py3langid.langid", "homura")
  identifier = langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE, norm_probs=True)
  identifier.set_languages(list(_ALPHABETIC))
  return identifier
