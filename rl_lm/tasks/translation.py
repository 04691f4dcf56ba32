"""A made-up pair of languages in which a translation's meaning can be checked exactly.

The source has a capital for each word, read as two syllables. In the target each letter is a
syllable, and a word has a long and a short form. A filler may be left out at no loss.
"""

import random
from collections.abc import Iterator

from rl_lm.data.splits import split_of
from rl_lm.tasks.problem import Problem, shuffled

# By sign, the long form and then the short one.
CONTENT = {
  **{sign: (f"{stem}yz", stem) for sign, stem in zip("ABCD", "klmn", strict=True)},
  **{sign: (f"{stem}yz", f"{stem}y") for sign, stem in zip("EFGH", "pqrs", strict=True)},
}
FILLERS = {"I": "tu", "J": "vu"}
SOURCE, TARGET = "signs", "letters"


def translate(source: str, verbosity: float, rng: random.Random) -> str:
  """Takes each long form, and keeps each filler, with the chance `verbosity`."""
  forms = (CONTENT.get(sign) or (FILLERS[sign], "") for sign in source)
  return "".join(long if rng.random() < verbosity else short for long, short in forms)


def sentences(level: int, split: str, rng: random.Random) -> Iterator[Problem]:
  """Yields sentences of `level` signs, with a translation that is more often long than short."""
  signs = [*CONTENT, *FILLERS]
  for index in shuffled(len(signs) ** level, rng):
    source = "".join(signs[index // len(signs) ** place % len(signs)] for place in range(level))
    if split_of(source) == split and not FILLERS.keys() >= set(source):
      answer = translate(source, rng.random() ** 0.5, rng)
      languages = {"source_language": SOURCE, "target_language": TARGET}
      yield Problem(source, answer, {"source": source, "reference": answer, **languages})
