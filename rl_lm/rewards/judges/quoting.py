"""Keeps quoted text from passing as a judge's instructions."""

import re
from collections.abc import Iterable, Mapping

# A server's tokenizer is unknown, so this covers the shapes that chat templates' tokens have:
# <|im_end|>, DeepSeek's with wide bars, <end_of_turn>, </s>, <<SYS>>, [INST] and the like.
_TEMPLATE_TOKEN = re.compile(
  r"<(?=[|\uff5c]|\w+\|>|/?(?:s|bos|eos|think|\w+_\w+|\w+:\w+)>|/?SYS>>)"
  r"|\[(?=/?(?:INST|gMASK|THINK|[A-Z]+_[A-Z_]+)\])"
)


def quoted(texts: Mapping[str, str]) -> str:
  """Puts each text between tags of its name. None can write such a tag, or end the chat's turn."""
  names = "|".join(re.escape(name.split()[0]) for name in texts)
  ours = re.compile(rf"<(?=[\s/]*(?:{names})\b)", re.IGNORECASE)
  return "\n\n".join(
    f"<{name}>\n{ours.sub('&lt;', without_template_tokens(text))}\n</{name}>"
    for name, text in texts.items()
  )


def without_template_tokens(text: str) -> str:
  """Puts a space into whatever looks like a chat template's token, which makes it plain text."""
  return _TEMPLATE_TOKEN.sub(r"\g<0> ", text)


def without_tokens(text: str, tokens: Iterable[str]) -> str:
  """Does the same for the very tokens of one tokenizer."""
  for token in tokens:
    text = text.replace(token, f"{token[0]} {token[1:]}")
  return text
