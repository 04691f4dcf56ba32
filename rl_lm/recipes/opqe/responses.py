"""Reads the text to search with out of a response. Its thinking is never part of that."""

import re

_ANSWER = r"\s*<answer>((?:(?!</?(?:think|answer)>).)*)</answer>\s*"
_THINK = r"\s*<think>(?:(?!</?(?:think|answer)>).)*</think>"


def read_tagged(text: str, require_think: bool) -> str | None:
  """Requires one `<answer>` block, and allows one `<think>` block before it and nothing else."""
  found = re.fullmatch(f"(?:{_THINK}){'' if require_think else '?'}{_ANSWER}", text, re.DOTALL)
  return found[1].strip() if found else None


def read_free(text: str, require_think: bool) -> str | None:
  """Takes what follows any thinking, or the last `<answer>` block in that, closed or not."""
  _, closed, text = text.rpartition("</think>")  # A chat template may have opened the block.
  if "<think>" in text or (require_think and not closed):
    return None
  return text.rpartition("<answer>")[2].partition("</answer>")[0].strip()


def repeat_rate(text: str) -> float:
  """Returns the share of its words that have come before."""
  words = re.findall(r"\w+", text.lower())
  return 1 - len(set(words)) / len(words) if words else 0.0
