"""Cuts a text into sentences and words."""

import re

_TITLES = ("Mr", "Mrs", "Ms", "Dr", "Prof", "St", "Mt", "vs")
_NO_TITLE = "".join(rf"(?<!\b{title})" for title in (*_TITLES, "[B-HJ-Z]"))  # Nor an initial.
_STOP = rf"(?:[!?\u2026]|{_NO_TITLE}\.)"
_SPEAKER = r"(?<=[!?][\"\u201d] )\w+ (?:said|asked|cried|shouted|yelled|replied|whispered)\b"
_CLOSING = r"[\"'\u201d\u2019)\]*\u300d\u300f]"
_END = re.compile(
  # Before a small letter, `"Stop!" she said` and `6 a.m. today` go on. Any other stop is an end,
  # or writing in lower case would get round the limit on sentences.
  rf"{_STOP}{_CLOSING}*\s(?![a-z]|{_SPEAKER})"
  rf"|(?<=[a-z]{{2}}){_STOP}(?=[A-Z]|(?!(?:com|org|net)\b)[a-z]{{2}})"
  rf"|(?<!\.\w)(?<!\.)(?<!\betc)(?<!\b[JS]r){_STOP}\s"
  rf"|[\u3002\uff01\uff1f]+{_CLOSING}*"
)
_LIST_MARK = re.compile(r"^(?:\d{1,2}[.)]|[-*]) ")
_PREAMBLE = re.compile(r"\s*[^\n]{0,80}:\**[ \t]*\n")
_ENDED = re.compile(rf"[.!?\u2026\u3002\uff01\uff1f]{_CLOSING}*$")


def sentences_of(text: str) -> list[str]:
  """Returns the sentences, each on one line. A line break ends one too."""
  lines = (_LIST_MARK.sub("", " ".join(line.split())) for line in text.splitlines())
  pieces = (piece for line in lines for piece in _END.sub("\\g<0>\n", line).split("\n"))
  sentences: list[str] = []
  for piece in filter(None, map(str.strip, pieces)):
    if sentences and not (words_of(piece) and words_of(sentences[-1])):
      sentences[-1] += f" {piece}"  # Stray marks are no sentence, but the judge should see them.
    else:
      sentences.append(piece)
  return sentences if words_of(text) else []


def ending_of(response: str) -> str:
  """Returns a response without a short first line such as `Here is the new ending:`."""
  return response[preamble.end() :] if (preamble := _PREAMBLE.match(response)) else response


def joined(sentences: list[str]) -> str:
  """Returns one paragraph, with a full stop for each sentence that lacks an end."""
  lines = filter(None, (" ".join(sentence.split()) for sentence in sentences))
  return " ".join(line if _ENDED.search(line) else f"{line}." for line in lines)


def words_of(text: str) -> list[str]:
  """Returns the words in lower case, without punctuation."""
  return re.findall(r"\w+", text.casefold())
