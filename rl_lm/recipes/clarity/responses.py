"""Takes a response apart: its format, its lines on the options, and what a judge may see of it."""

import re
from collections.abc import Iterable, Sequence

from rl_lm.errors import UserError
from rl_lm.rewards.choices import read_choice_set
from rl_lm.types import Episode, Example

_TAGS = ("<think>", "</think>", "<answer>", "</answer>")
_FORMAT = re.compile(
  r"\s*<think>.*</think>\s*<answer>[^{}]*\{[^{}]*\}[^{}]*</answer>\s*", re.DOTALL
)
# "A.", "(A)", "- **A**:" or "Option A is", but not the first word of "A culture shows".
_LABEL = re.compile(
  r"[\s*#>-]*+(?:(?i:option|choice|statement) \(?([A-Z])\b|\(?([A-Z])\**[.:)])[\s*.:)]*+"
)
_SUMMING_UP = (
  r"in (?:summary|conclusion|short)|to (?:sum up|summari[sz]e|conclude)|final answer|"
  r"(?:summary|conclusion)\W{0,2}:"
)
_OPENS_SUMMARY = re.compile(rf"(?i)\W*(?:{_SUMMING_UP}|(?:therefore|thus|hence|so|overall)\b)")
# X is any letter of the question's, so that "the answer is DNA" stays.
_CHOOSING = (
  r"(?i:\b(?:(?:answers?|options?|choices?|statements?|ones|chosen|selected)\W{0,2}"
  r"(?: is| are| would be|[:=])|I(?: will)? (?:choose|pick|select))\W{0,6}(?:options? )?)"
)
_ANNOUNCEMENT = (
  rf"(?P<set>(?<![\w}}^])\{{(?:X|[\s,\\])*\}}|\\boxed\b|{_CHOOSING}(?:XX+|none)\b)"
  rf"|{_CHOOSING}X\b"
  rf"|\bX,? (?:and|&) X are (?:both |the )?(?:correct|right|true|answers)\b"
  rf"|(?i:\b(?:{_SUMMING_UP}))"
)
_ARTICLE = re.compile(r"^\s*A (?!(?:and|or|is|it is)\b)(?=[a-z0-9])")
_SENTENCE_END = re.compile(r"(?<=[^A-Z][.!?])[ \t]+")


def letters_of(example: Example) -> list[str]:
  """Returns the letters of a question's options."""
  if not isinstance(options := example.fields.get("options"), dict) or "stem" not in example.fields:
    raise UserError(
      f"{example.id} has no lettered `options` and `stem`. Set data.row_function=option_sets."
    )
  return list(options)


def is_formatted(text: str) -> bool:
  """Whether it is a think block, then an answer block with one pair of braces."""
  return all(text.count(tag) == 1 for tag in _TAGS) and bool(_FORMAT.fullmatch(text))


def is_structured(text: str, letters: Sequence[str]) -> bool:
  """Whether the think block has a line on each option, in order and with no other between."""
  return _option_lines(_thinking(text).splitlines(), letters) is not None


def chosen_in(episode: Episode) -> frozenset[str] | None:
  """Returns its set. Braces in a response that was cut off before its answer do not count."""
  cut_off = episode.truncated and "<answer>" not in episode.text
  return None if cut_off else read_choice_set(episode.text)


def reasoning_of(text: str, letters: Sequence[str]) -> str:
  """Returns the think block without its conclusion, or anything else that announces an answer."""
  lines = _thinking(text).splitlines()
  if span := _option_lines(lines, letters):
    lines = [line for line in lines[: span.start] if not _names(line, letters)] + lines[span]
  else:
    # The last paragraph goes, unless it is the only one or brings up another option.
    firsts = {_label(line): place for place, line in reversed(list(enumerate(lines)))}
    last = max((firsts[letter] for letter in letters if letter in firsts), default=0)
    end = max((p for p in range(last, len(lines)) if not lines[p].strip()), default=len(lines))
    summaries = (p for p in range(last + 1, end) if _OPENS_SUMMARY.match(lines[p]))
    lines = lines[: next(summaries, end)]
    if firsts.keys().isdisjoint(letters):  # With no label, a bare letter is only a choice.
      lines = [_without_letters(line, letters) for line in lines]
  return "\n".join(_without_announcements(line, letters) for line in lines).strip()


def passages_of(reasoning: str, letters: Sequence[str]) -> dict[str, str]:
  """Returns what is said of each option, from its label to the next. Some may be missing."""
  passages: dict[str, str] = {}
  letter = None
  for line in reasoning.splitlines():
    if (label := _label(line)) and label in letters:
      letter, line = label, _LABEL.sub("", line, count=1)
    if letter:
      passages[letter] = f"{passages.get(letter, '')} {line}".strip()
  return {letter: passage for letter, passage in passages.items() if passage}


def _thinking(text: str) -> str:
  before, closed, _ = text.partition("</think>")
  return before.partition("<think>")[2].partition("<answer>")[0].strip() if closed else ""


def _label(line: str) -> str | None:
  return match[1] or match[2] if (match := _LABEL.match(line)) else None


def _option_lines(lines: Sequence[str], letters: Sequence[str]) -> slice | None:
  places = [place for place, line in enumerate(lines) if line.strip()]
  labels = [_label(lines[p]) if _LABEL.sub("", lines[p], count=1) else None for p in places]
  for start in range(len(places)):
    if labels[start : start + len(letters)] == list(letters):
      return slice(places[start], places[start + len(letters) - 1] + 1)
  return None


def _names(text: str, letters: Iterable[str]) -> bool:
  return not set(letters).isdisjoint("".join(re.findall(r"\b[A-Z]\b", text)))


def _without_letters(line: str, letters: Sequence[str]) -> str:
  sentences = _SENTENCE_END.split(line)
  return " ".join(s for s in sentences if not _names(_ARTICLE.sub("", s), letters))


def _without_announcements(line: str, letters: Sequence[str]) -> str:
  """Drops their sentences. In an option's line, one that names no other option is its verdict."""
  announcement = re.compile(_ANNOUNCEMENT.replace("X", f"[{''.join(letters)}]"))
  if not (label := _LABEL.match(line)):
    return " ".join(s for s in _SENTENCE_END.split(line) if not announcement.search(s))
  others, kept = set(letters) - {_label(line)}, []
  for sentence in _SENTENCE_END.split(line[label.end() :]):
    starts = (
      found.start()
      for found in announcement.finditer(sentence)
      if found["set"] or _names(sentence[found.start() :], others)
    )
    if (start := next(starts, None)) is None:
      kept.append(sentence)
    elif not kept:  # The verdict may come before it.
      kept.append(sentence[:start])
  return (label[0] + " ".join(kept)).rstrip()
