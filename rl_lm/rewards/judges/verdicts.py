"""Reads verdicts from a server's reply, and their probabilities from its likeliest tokens."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rl_lm.rewards.judges.interface import Reply

_SCALE = re.compile(r"\s*(?:/|out of)\s*\d+")


class Token(NamedTuple):
  """A token of a reply, and the log-probs of the likeliest tokens in its place, with its own."""

  text: str
  likeliest: Mapping[str, float]


def read_probabilities(
  reply: Reply, tokens: Sequence[Token], verdicts: Sequence[str]
) -> np.ndarray | None:
  """Returns each verdict's chance, or None if the reply gives no clear verdict.

  Without `tokens`, the verdict that it gives has all of the probability.
  """
  if not (found := _find(reply, verdicts)):
    return None
  place, start, end = found
  mass = np.zeros(len(verdicts))
  if "".join(token.text for token in tokens).lstrip().startswith(reply.text.lstrip()[:end]):
    mass = _masses(tokens, verdicts, place, start, end)
  return mass / mass.sum() if mass[place] > 0 else np.eye(len(verdicts))[place]


def _find(reply: Reply, verdicts: Sequence[str]) -> tuple[int, int, int] | None:
  """Returns the verdict's place in the list, and its span in the text less any opening space.

  It must open the reply as a clause of its own, or be the only one in a reply that is complete.
  """
  text = _SCALE.sub(lambda scale: "." * len(scale[0]), reply.text.lstrip())
  mentions = sorted(
    (match.start(), -match.end(), place)
    for place, verdict in enumerate(verdicts)
    for match in re.finditer(rf"(?<![\w./-]){_pattern(verdict)}(?!\w|[.,/-]\w)", text)
  )
  if not mentions:
    return None
  start, end, place = mentions[0][0], -mentions[0][1], mentions[0][2]
  opens = not re.search(r"\w", text[:start]) and not re.match(r" *\w", text[end:])
  alone = all(other == place or -stop <= end for _, stop, other in mentions)
  return (place, start, end) if opens or (alone and not reply.truncated) else None


def _masses(
  tokens: Sequence[Token], verdicts: Sequence[str], place: int, start: int, end: int
) -> np.ndarray:
  """Follows the reply through its verdict. Each token that it passed over may be another's."""
  mass, reach, text = np.zeros(len(verdicts)), 1.0, ""
  for token in tokens:
    before, text = text, (text + token.text).lstrip()
    if len(text) <= start:
      continue
    rivals = {other: (before[start:] + other).lstrip() for other in token.likeliest}
    for other, spelt in rivals.items():
      if other != token.text and (meant := _meant(spelt, verdicts, [*rivals.values()])) is not None:
        mass[meant] += reach * math.exp(token.likeliest[other])
    reach *= math.exp(token.likeliest[token.text])
    if len(text) > end or _begun(text[start:], verdicts) == [place]:
      break
  mass[place] += reach
  return mass


def _meant(text: str, verdicts: Sequence[str], rivals: Sequence[str]) -> int | None:
  """Returns the verdict that a reply which opens with `text` must have, if only one fits."""
  whole = [i for i, verdict in enumerate(verdicts) if re.match(rf"{_pattern(verdict)}\W", text)]
  fitting = _begun(text, verdicts) or whole
  if len(fitting) > 1:  # The token 1 may go on to 10, unless 10 is seen to be a token itself.
    fitting = [i for i in fitting if verdicts[i] == text or verdicts[i] not in rivals]
  return fitting[0] if text and len(fitting) == 1 else None


def _begun(text: str, verdicts: Sequence[str]) -> list[int]:
  return [
    place
    for place, verdict in enumerate(verdicts)
    if verdict == text or (len(verdict) > 1 and verdict.casefold().startswith(text.casefold()))
  ]


def _pattern(verdict: str) -> str:
  """A single letter keeps its case, so that the word "a" is not the verdict A."""
  return re.escape(verdict) if len(verdict) == 1 else f"(?i:{re.escape(verdict)})"
