"""Compares Homura's counters with the eSpeak NG synthesiser, on the words of a text.

  python -m benchmarks.syllable_agreement LANGUAGE TEXT_FILE [LANGUAGE TEXT_FILE ...]

It needs the program espeak-ng, whose vowels are taken for syllables. That errs too, above all on
names. Each word is read by itself, and weighs as often as it occurs.
"""

import collections
import re
import subprocess
import sys
from pathlib import Path

from rl_lm.evaluation.studies import markdown_table
from rl_lm.recipes.homura.syllables import hyphenated, spoken, words_of

_VOICES = {"en": "en-us", "de": "de", "es": "es"}
# A phoneme with a vowel, or a consonant that is marked as a syllable.
_NUCLEUS = re.compile("[aeiouyæøœɐɑɒɔəɘɚɛɜɝɨɪɯɵɶʉʊʌʏᵻ\u0329]")  # noqa: RUF001


def said(words: list[str], language: str) -> list[int]:
  command = ["espeak-ng", "-q", "--ipa", "--sep=_", "-v", _VOICES[language]]
  text = "".join(f"{word}\n" for word in words)
  lines = subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout
  phonemes = [re.split("[_ ]", re.sub(r"\(.*?\)", "", line)) for line in lines.splitlines()]
  return [sum(bool(_NUCLEUS.search(phoneme)) for phoneme in word) for word in phonemes]


def compare(language: str, path: str) -> list[object]:
  uses = collections.Counter(words_of(Path(path).read_text(encoding="utf-8")))
  counts = dict(zip(uses, said(list(uses), language), strict=True))
  row: list[object] = [language, uses.total()]
  for counter in (spoken, hyphenated):
    differing = [word for word, _ in uses.most_common() if counter(word, language) != counts[word]]
    print(language, counter.__name__, "differs most often on:", *differing[:25], file=sys.stderr)
    row.append(f"{1 - sum(uses[word] for word in differing) / uses.total():.1%}")
  return row


if __name__ == "__main__":
  rows = map(compare, sys.argv[1::2], sys.argv[2::2])
  print(markdown_table(["language", "words", "spoken", "pyphen"], rows))
