"""Cuts a text into sentences and words."""

import re

_TITLES = ("Mr", "Mrs", "Ms", "Dr", "Prof", "St", "Mt", "vs")
_NO_TITLE = "".join(rf"(?<!\b{title})" for title in _TITLES)
_STOP = rf"(?:[!?\u2026]|{_NO_TITLE}\.)"
_CLOSING = r"[\"'\u201d\u2019)\]*\u300d\u300f]"
_END = re.compile(
  # Before a small letter, `"Stop!" she said` and `6 a.m. today` go on. Any other stop is an end,
  # or writing in lower case would get round the limit on sentences.
  rf"{_STOP}{_CLOSING}*\s(?![a-z\s])"
  rf"|(?<!\.\w)(?<!\.)(?<!\betc)(?<!\b[JS]r){_STOP}\s"
  rf"|[\u3002\uff01\uff1f]+{_CLOSING}*"
)
_LIST_MARK = re.compile(r"^(?:\d{1,2}[.)]|[-*]) ")
_ENDED = re.compile(rf"[.!?\u2026\u3002\uff01\uff1f]{_CLOSING}*$")


def sentences_of(text: str) -> list[str]:
  """Returns the sentences, each on one line. A line break ends one too."""
  lines = (_LIST_MARK.sub("", " ".join(line.split())) for line in text.splitlines())
  pieces = (piece for line in lines for piece in _END.sub("\\g<0>\n", line).split("\n"))
  return [piece.strip() for piece in pieces if words_of(piece)]


def joined(sentences: list[str]) -> str:
  """Returns one paragraph, with a full stop for each sentence that lacks an end."""
  lines = filter(None, (" ".join(sentence.split()) for sentence in sentences))
  return " ".join(line if _ENDED.search(line) else f"{line}." for line in lines)


def words_of(text: str) -> list[str]:
  """Returns the words in lower case, without punctuation."""
  return re.findall(r"\w+", text.casefold())
