"""Turns an example into the token ids that the model reads."""

import dataclasses
import functools
import re

from absl import logging

from rl_lm.errors import UserError
from rl_lm.media.encoders import Encoders
from rl_lm.model.tokenizer import Tokenizer, as_plain_text
from rl_lm.types import Example, Messages

_ROLE_MARKER = re.compile(r"<\|(?:im_start|start_header_id|user)\|>|\[INST\]|<start_of_turn>")


@dataclasses.dataclass(frozen=True)
class PromptEncoder:
  """Adds the config's wording and the chat template. It never shortens a prompt.

  Attributes:
    tokenizer: The model's.
    chat: Whether a text prompt becomes a user's message, if the model has a chat template.
    system_prompt: Goes first, unless the prompt has a system message of its own.
    instruction: Follows the last user message.
    briefing: What an environment adds to the system message, such as its tools.
    encoders: The model's, for examples with media.
  """

  tokenizer: Tokenizer
  chat: bool = True
  system_prompt: str = ""
  instruction: str = ""
  briefing: str = ""
  encoders: Encoders | None = None

  def __call__(self, example: Example) -> tuple[int, ...]:
    try:
      if not example.media:
        return self.tokenizer.encode_prompt(self.worded(example.prompt))
      if self.encoders is None:
        raise UserError("it has media, which this model does not read.")
      return self.encoders.encode_prompt(self.tokenizer, self.worded(example.prompt), example.media)
    except Exception as error:  # A chat template may raise anything at a chat it dislikes.
      raise UserError(f"{example.id}: cannot encode the prompt: {error}") from error

  def response(self, example: Example, text: str) -> tuple[int, ...]:
    """Returns the ids of `text` as the model would write it after this prompt, and then stop."""
    try:
      return self.tokenizer.encode_response(self.worded(example.prompt), text)
    except Exception as error:
      raise UserError(f"{example.id}: cannot encode the response: {error}") from error

  def warn_of_misfit(self, example: Example) -> None:
    """Warns if the prompt is a chat that the model has no template for, or has one's marks."""
    is_chat, has_template = not isinstance(example.prompt, str), self.tokenizer.has_chat_template
    if is_chat and not has_template:
      logging.warning(
        "%s is a chat, but the model has no chat template. Messages are joined as plain text.",
        example.id,
      )
    elif has_template and (is_chat or self.chat) and _ROLE_MARKER.search(str(example.prompt)):
      logging.warning(
        "%s has been through a chat template, and will go through another. Set data.prompt_field "
        "to the bare question%s.",
        *(example.id, "" if is_chat else ", or data.chat=False"),
      )

  def worded(self, prompt: str | Messages) -> str | Messages:
    """Returns the prompt with the config's wording, before any chat template."""
    if isinstance(prompt, str) and not (self.chat and self.tokenizer.has_chat_template):
      return _paragraphs(self.system_prompt, self.briefing, prompt, self.instruction)
    messages = self.as_chat(prompt)
    return messages if self.tokenizer.has_chat_template else as_plain_text(messages)

  def as_chat(self, prompt: str | Messages) -> Messages:
    """Likewise, but as messages even if this model has no chat template."""
    if isinstance(prompt, str):
      prompt = [{"role": "user", "content": prompt}]
    messages = [dict(message) for message in prompt]
    if self.instruction and (asked := [m for m in messages if m["role"] == "user"]):
      asked[-1]["content"] += f"\n\n{self.instruction}"
    wanted = self.system_prompt or (self.briefing and _takes_system_message(self.tokenizer))
    if wanted and messages[0]["role"] != "system":
      messages.insert(0, {"role": "system", "content": self.system_prompt})
    if self.briefing:
      texts = messages[0]["content"], self.briefing
      messages[0]["content"] = _paragraphs(
        *(texts if messages[0]["role"] == "system" else texts[::-1])
      )
    return messages


@functools.lru_cache(maxsize=8)
def _takes_system_message(tokenizer: Tokenizer) -> bool:
  try:
    tokenizer.encode_prompt([{"role": role, "content": "?"} for role in ("system", "user")])
  except Exception:
    return False
  return True


def _paragraphs(*texts: str) -> str:
  return "\n\n".join(filter(None, texts))
