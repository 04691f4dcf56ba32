"""Turns an environment's messages into the ids that lie between two of the policy's turns."""

import functools
from typing import Any

from rl_lm.errors import UserError
from rl_lm.model.tokenizer import Tokenizer, as_plain_text
from rl_lm.rewards.judges.quoting import without_tokens
from rl_lm.types import Messages

_ASKED, _SAID = [{"role": "user", "content": "?"}], "."


def cut(text: str, limit: int, tokenizer: Tokenizer) -> str:
  """Keeps the first `limit` tokens of a text, or all of it if that is 0, and marks a cut."""
  if not limit:
    return text
  start = text[: 64 * limit]  # Far more than fits, so that a huge text is never tokenized.
  ids = tokenizer.encode(start)
  if len(ids) <= limit and start == text:
    return text
  return f"{tokenizer.decode(ids[:limit], keep_special=True)} [cut]"


def between_turns(
  messages: Messages, tokenizer: Tokenizer, *, chat: bool, closed: bool
) -> tuple[int, ...]:
  """Returns the separator, the messages and the opening of the next turn.

  The turns so far are never rendered again, so their ids stay as they were sampled.

  Args:
    messages: Their texts stay text, even where they spell a special token.
    tokenizer: The policy's.
    chat: Whether the prompt went through the chat template.
    closed: Whether the last turn ended with a stop token. If not, the template's is added.
  """
  special = _special_tokens(tokenizer)
  safe = [{**m, "content": without_tokens(m["content"], special)} for m in messages]
  if not chat:
    return tokenizer.encode(f"\n\n{as_plain_text(safe)}\n\n")
  if not _shows_tool_messages(tokenizer):
    safe = as_users(safe)
  try:
    whole = _rendered(safe, tokenizer)
  except Exception as error:  # A chat template may raise anything at a chat it dislikes.
    raise UserError(f"The chat template refuses the environment's messages: {error}") from error
  # By counting stops, as some templates write a past turn otherwise than an open one.
  start = tokenizer.encode_prompt(_ASKED) + tokenizer.encode_response(_ASKED, _SAID)
  count = sum(token in tokenizer.stop_ids for token in start)
  stops = [place for place, token in enumerate(whole) if token in tokenizer.stop_ids]
  if len(stops) < count:
    raise UserError(
      "The chat template ends a turn with none of the model's stop tokens. Add its end-of-turn "
      "token to eos_token_id in generation_config.json, or set data.chat=false."
    )
  return whole[stops[count - 1] + closed :]


def _rendered(messages: Messages, tokenizer: Tokenizer) -> tuple[int, ...]:
  return tokenizer.encode_prompt([*_ASKED, {"role": "assistant", "content": _SAID}, *messages])


@functools.lru_cache(maxsize=8)
def _special_tokens(tokenizer: Tokenizer) -> list[str]:
  return [t.content for t in tokenizer.backend.added_tokens_decoder.values() if t.special]


@functools.lru_cache(maxsize=8)
def _shows_tool_messages(tokenizer: Tokenizer) -> bool:
  """Some templates refuse that role, and some skip it without a word."""
  try:
    ids = _rendered([{"role": "tool", "name": "t", "content": "marker"}], tokenizer)
  except Exception:
    return False
  return "marker" in tokenizer.decode(ids)


def as_users(messages: Messages) -> list[dict[str, Any]]:
  """Words tools' results as the user's. Roles may have to alternate, so neighbours are joined."""
  joined: list[dict[str, Any]] = []
  for message in messages:
    role, text = message["role"], message["content"]
    if role == "tool":
      role, text = "user", f"<tool_response>\n{text}\n</tool_response>"
    if joined and joined[-1]["role"] == role:
      text = f"{joined.pop()['content']}\n{text}"
    joined.append({"role": role, "content": text})
  return joined
