"""Keeps quoted text from passing as a judge's instructions."""

import re
from collections.abc import Iterable

# A server's tokenizer is unknown, so this covers the shapes that chat templates' tokens have:
# <|im_end|>, DeepSeek's with wide bars, <end_of_turn>, </s>, <<SYS>>, [INST] and the like.
_TEMPLATE_TOKEN = re.compile(
  r"<(?=[|\uff5c]|\w+\|>|/?(?:s|bos|eos|think|\w+_\w+|\w+:\w+)>|/?SYS>>)"
  r"|\[(?=/?(?:INST|gMASK|THINK|[A-Z]+_[A-Z_]+)\])"
)


def quoted(tag: str, text: str) -> str:
  """Returns `text` between <tag> and </tag>, unable to close those or to end the chat's turn."""
  ours = re.compile(rf"<(?=\s*/?\s*{re.escape(tag.partition(' ')[0])}\b)", re.IGNORECASE)
  inside = ours.sub("&lt;", without_template_tokens(text))
  return f"<{tag}>\n{inside}\n</{tag.partition(' ')[0]}>"


def without_template_tokens(text: str) -> str:
  """Puts a space into whatever looks like a chat template's token, which makes it plain text."""
  return _TEMPLATE_TOKEN.sub(r"\g<0> ", text)


def without_tokens(text: str, tokens: Iterable[str]) -> str:
  """Does the same for the very tokens of one tokenizer."""
  for token in tokens:
    text = text.replace(token, f"{token[0]} {token[1:]}")
  return text
