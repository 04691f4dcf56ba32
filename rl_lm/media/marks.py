"""Where in a prompt its media go: at `<image>`, `<video>` and `<audio>`, or else at the start."""

import collections
import re
from collections.abc import Sequence

from rl_lm.errors import UserError
from rl_lm.model.senses import MARK
from rl_lm.types import Medium, Messages

KINDS = ("image", "video", "audio")
_MARKS = re.compile(f"<({'|'.join(KINDS)})>")


def placed(prompt: str | Messages, media: Sequence[Medium]) -> tuple[str | Messages, list[Medium]]:
  """Returns the prompt with `MARK` in each medium's place, and the media in that order."""
  texts = [prompt] if isinstance(prompt, str) else [m.get("content") or "" for m in prompt]
  marks = collections.Counter(kind for text in texts for kind in _MARKS.findall(text))
  waiting = {kind: [medium for medium in media if medium.kind == kind] for kind in KINDS}
  for kind, count in marks.items():
    if count != len(waiting[kind]):
      raise UserError(
        f"the prompt has {count} of <{kind}>, but its row has {len(waiting[kind])} in "
        f"data.{kind}_field. Give each a mark, or none."
      )
  roles = ["user"] if isinstance(prompt, str) else [message["role"] for message in prompt]
  first = roles.index("user") if "user" in roles else 0
  texts[first] = "".join(f"<{m.kind}>" for m in media if m.kind not in marks) + texts[first]
  ordered = [waiting[kind].pop(0) for text in texts for kind in _MARKS.findall(text)]
  texts = [_MARKS.sub(MARK, text) for text in texts]
  if isinstance(prompt, str):
    return texts[0], ordered
  return [{**m, "content": t} if t else m for m, t in zip(prompt, texts, strict=True)], ordered


def without_marks(text: str) -> str:
  """Makes whatever looks like a mark plain text."""
  return _MARKS.sub(r"< \1>", text)
