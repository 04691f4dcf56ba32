"""Search in miniature: queries that use synonyms which no document has."""

import functools
import itertools
import random
import string
from collections.abc import Iterator

from rl_lm.data.splits import split_of
from rl_lm.tasks.problem import Problem

CORPUS = "task:synonyms"
# A word is one character, and so one token of a byte-level model.
SYNONYMS = dict(zip("abcdefghijklmnopqr", "stuvwxyz" + string.digits, strict=True))


@functools.cache
def documents() -> dict[str, str]:
  """Returns 400 texts of four words by their ids, the same ones in every run."""
  rng = random.Random(CORPUS)
  topics = rng.sample(list(itertools.combinations(SYNONYMS, 4)), 400)
  return {f"d{number}": " ".join(rng.sample(words, 4)) for number, words in enumerate(topics)}


def queries(level: int, split: str, rng: random.Random) -> Iterator[Problem]:
  """Yields `level` words of a document in any order, each as likely to be given as its synonym.

  `relevant` lists the documents that have them all, and the answer is the text of one of those.
  All wordings of the same words are in one split.
  """
  holders: dict[tuple[str, ...], list[str]] = {}
  for name, text in documents().items():
    for words in itertools.combinations(sorted(text.split()), level):
      holders.setdefault(words, []).append(name)
  wordings = [
    (words, said)
    for words in holders
    if split_of("".join(words)) == split
    for said in itertools.product(*((word, SYNONYMS[word]) for word in words))
  ]
  rng.shuffle(wordings)
  for words, said in wordings:
    answer = documents()[rng.choice(holders[words])]
    fields = {"relevant": holders[words], "corpus": CORPUS}
    yield Problem(" ".join(rng.sample(said, level)), answer, fields)
