"""Reads the speech in SRT files, and pairs two tracks by their times."""

import html
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rl_lm.data.streams import read_text
from rl_lm.errors import UserError
from rl_lm.extras import library
from rl_lm.recipes.homura.syllables import HAN, words_of

# Sounds in brackets, notes of music, and a speaker's dash or name in capitals.
_UNSPOKEN = re.compile(
  r"\[[^\]]*\]|【[^】]*】|[(\uff08][^)\uff09]*[)\uff09]|[♪♫]"
  r"|^ *(?:[-\u2013](?!\d) *)?(?:[A-Z][A-Z .]+:(?!\d))?",
  re.MULTILINE,
)
# A cue that stays longer, or that would join more, is a sign, a song or a credit.
_LONGEST_SECONDS, _MOST_JOINED = 15, 4
_TIME = r"\d{1,2}:\d{1,2}:\d{1,2}[.,]\d{1,3}"


class Cue(NamedTuple):
  """What is said between two times, in seconds. A line of parallel text has no times."""

  text: str
  start: float = 0.0
  end: float = 0.0
  reference: str = ""


def read_srt(path: str, language: str) -> list[Cue]:
  """Returns the cues in order of time, without markup. One with no speech has no text.

  Where most cues have a line in Chinese and one in an alphabet, only those of `language` are read.
  """
  content = "".join(read_text(path))
  for number, line in enumerate(content.split("\n"), 1):
    # The library would take a broken line of times for more text of the cue before.
    looks_timed = re.match(r"\s*\d+:\d+:\d.*>|.*\d\s*-->\s*\d", line)
    if looks_timed and len(re.findall(_TIME, line)) != 2:
      raise UserError(
        f"{path}:{number}: cannot read the times {line!r:.60}. Write them as "
        "00:01:02,500 --> 00:01:04,000."
      )
  events = library("pysubs2", "homura").SSAFile.from_string(content, format_="srt")
  said = [_UNSPOKEN.sub("", html.unescape(event.plaintext)).split("\n") for event in events]
  scripts = [{bool(HAN.search(x)) for x in lines if HAN.search(x) or words_of(x)} for lines in said]
  if 2 * scripts.count({True, False}) > sum(map(bool, scripts)):
    said = [[x for x in lines if bool(HAN.search(x)) == (language == "zh")] for lines in said]
  cues = []
  for event, lines in zip(events, said, strict=True):
    text = " ".join(" ".join(lines).split())
    cues.append(cue := Cue(text, event.start / 1000, event.end / 1000))
    if text and cue.end <= cue.start:
      raise UserError(f"{path}: the cue {text!r:.60} at {cue.start} s must end after it starts.")
  if not cues:
    raise UserError(f"{path} has no subtitles. Give an SRT file.")
  return sorted(cues, key=lambda cue: cue.start)


def aligned(sources: Sequence[Cue], references: Sequence[Cue]) -> tuple[list[Cue], int]:
  """Returns the sources with their references, and how many references belong to none.

  Two cues belong together if they share over half of the shorter one's time. Where the tracks cut
  a sentence differently, the cues that are so linked are joined.
  """
  starts, ends = np.array([[cue.start, cue.end] for cue in sources]).reshape(-1, 2).T
  texts: list[list[str]] = [[] for _ in sources]
  joins_previous, unmatched = np.zeros(len(sources), bool), 0
  for cue in references:
    shared = np.minimum(ends, cue.end) - np.maximum(starts, cue.start)
    links = 2 * shared > np.minimum(ends - starts, cue.end - cue.start)
    linked = np.flatnonzero(links & (ends - starts <= _LONGEST_SECONDS))
    first = linked[0] if linked.size else 0
    while joins_previous[first]:
      first -= 1
    if (
      linked.size and linked[-1] - first < _MOST_JOINED and cue.end - cue.start <= _LONGEST_SECONDS
    ):
      texts[linked[0]].append(cue.text)
      joins_previous[linked[0] + 1 : linked[-1] + 1] = True
    else:
      unmatched += 1
  cues: list[Cue] = []
  for cue, own, joins in zip(sources, texts, joins_previous, strict=True):
    if joins:
      earlier = cues.pop()
      own = [earlier.reference, *own]
      cue = Cue(f"{earlier.text} {cue.text}", earlier.start, max(earlier.end, cue.end))
    cues.append(cue._replace(reference=" ".join(own)))
  return cues, unmatched
