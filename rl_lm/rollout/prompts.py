"""Turns an example into the token ids that the model reads."""

import dataclasses

from rl_lm.errors import UserError
from rl_lm.model.tokenizer import Tokenizer
from rl_lm.types import Example, Messages


@dataclasses.dataclass(frozen=True)
class PromptEncoder:
  """Adds the config's wording and the chat template. It never shortens a prompt.

  Attributes:
    tokenizer: The model's.
    chat: Whether a text prompt becomes a user's message, if the model has a chat template.
    system_prompt: Goes first, unless the prompt has a system message of its own.
    instruction: Follows the last user message.
  """

  tokenizer: Tokenizer
  chat: bool = True
  system_prompt: str = ""
  instruction: str = ""

  def __call__(self, example: Example) -> tuple[int, ...]:
    try:
      return self.tokenizer.encode_prompt(self._worded(example.prompt))
    except Exception as error:  # A chat template may raise anything at a chat it dislikes.
      raise UserError(f"{example.id}: cannot encode the prompt: {error}") from error

  def _worded(self, prompt: str | Messages) -> str | Messages:
    if isinstance(prompt, str):
      if not (self.chat and self.tokenizer.has_chat_template):
        return "\n\n".join(filter(None, [self.system_prompt, prompt, self.instruction]))
      prompt = [{"role": "user", "content": prompt}]
    messages = [dict(message) for message in prompt]
    if self.instruction and (asked := [m for m in messages if m["role"] == "user"]):
      asked[-1]["content"] += f"\n\n{self.instruction}"
    if self.system_prompt and messages[0]["role"] != "system":
      messages.insert(0, {"role": "system", "content": self.system_prompt})
    return messages
