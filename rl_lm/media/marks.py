"""Where in a prompt its media go: at `<image>`, `<video>` and `<audio>`, or else at the start."""

import re
from collections.abc import Collection, Sequence

from rl_lm.errors import UserError
from rl_lm.model.senses import MARK
from rl_lm.types import Medium, Messages

KINDS = ("image", "video", "audio")
_MARKS = re.compile(f"<({'|'.join(KINDS)})>")


def check_marks(prompt: str | Messages, media: Sequence[Medium], kinds: Collection[str]) -> None:
  """Refuses a prompt that has marks of one of these kinds, but not one for each medium."""
  found = [kind for text in _texts(prompt) for kind in _MARKS.findall(text)]
  for kind in kinds:
    if (marks := found.count(kind)) not in (0, count := sum(m.kind == kind for m in media)):
      raise UserError(
        f"the prompt has {marks} of <{kind}>, but its row has {count} in data.{kind}_field. Give "
        f"each a mark, or none. For the word itself, write < {kind}>."
      )


def placed(prompt: str | Messages, media: Sequence[Medium]) -> tuple[str | Messages, list[Medium]]:
  """Returns the prompt with `MARK` in each medium's place, and the media in that order."""
  waiting = {m.kind: [alike for alike in media if alike.kind == m.kind] for m in media}
  check_marks(prompt, media, waiting)
  texts, ordered = _texts(prompt), []
  roles = ["user"] if isinstance(prompt, str) else [message["role"] for message in prompt]
  unmarked = (m.kind for m in media if not any(f"<{m.kind}>" in text for text in texts))
  first = roles.index("user") if "user" in roles else 0
  texts[first] = "".join(f"<{kind}>" for kind in unmarked) + texts[first]

  def mark(found: re.Match[str]) -> str:
    if found[1] not in waiting:
      return without_marks(found[0]) if found[0] == MARK else found[0]
    ordered.append(waiting[found[1]].pop(0))
    return MARK

  texts = [_MARKS.sub(mark, text) for text in texts]
  if isinstance(prompt, str):
    return texts[0], ordered
  return [{**m, "content": t} if t else m for m, t in zip(prompt, texts, strict=True)], ordered


def without_marks(text: str) -> str:
  """Makes whatever looks like a mark plain text."""
  return _MARKS.sub(r"< \1>", text)


def _texts(prompt: str | Messages) -> list[str]:
  return [prompt] if isinstance(prompt, str) else [m.get("content") or "" for m in prompt]
