"""Text to token ids and back, through a transformers tokenizer and its chat template."""

import datetime
import functools
import logging
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rl_lm.errors import UserError
from rl_lm.model.senses import MARK
from rl_lm.types import Messages

_DATE_CALL = re.compile(r"""strftime_now\(\s*("[^"]*"|'[^']*')\s*\)""")
_TODAY = datetime.datetime(2024, 7, 26)

# transformers says so as it is imported, which looks like a broken install. We need no PyTorch.
logging.getLogger("transformers").addFilter(lambda log: "PyTorch was not found" not in str(log.msg))


class Tokenizer:
  """A transformers tokenizer, with every id that ends a response.

  Attributes:
    backend: The transformers tokenizer.
    stop_ids: The tokenizer's end token, then those that the model's files name.
    takes_parts: Whether its chat template reads a message as a list of texts and images.
  """

  def __init__(self, backend: Any, stop_ids: Iterable[int] = ()) -> None:
    self.backend = backend
    candidates = (backend.eos_token_id, *stop_ids)
    self.stop_ids = tuple(dict.fromkeys(i for i in candidates if i is not None))
    self.takes_parts = False
    self._adds_bos = backend.encode("a")[0] == backend.bos_token_id

  @classmethod
  def load(cls, folder: Path, stop_ids: Iterable[int] = ()) -> "Tokenizer":
    """Loads the tokenizer in a model's folder."""
    import transformers

    if not any((folder / f).exists() for f in ("tokenizer.json", "tokenizer.model", "vocab.json")):
      raise UserError(f"{folder} has no tokenizer. Save the model's tokenizer into it.")
    try:
      backend = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
      raise UserError(f"Cannot load the tokenizer in {folder}: {error}") from error
    return cls(backend, stop_ids)

  @property
  def has_chat_template(self) -> bool:
    """Whether it can encode chat messages."""
    return bool(self.backend.chat_template)

  @property
  def pad_id(self) -> int | None:
    """Its padding token, or else its end token, which is what people then pad with."""
    pad = self.backend.pad_token_id
    return self.backend.eos_token_id if pad is None else pad

  def encode(self, text: str) -> tuple[int, ...]:
    """Encodes text that continues a sequence: no token is added."""
    return tuple(self.backend.encode(text, add_special_tokens=False, verbose=False))

  def prompt_text(self, prompt: str | Messages) -> str:
    """Returns text as it is, or messages through the chat template, ready for the reply."""
    return self._text(prompt, open_reply=True)

  def encode_prompt(self, prompt: str | Messages) -> tuple[int, ...]:
    """Encodes `prompt_text`. If the tokenizer uses a beginning token, that comes first, once."""
    ids, bos = self.encode(self.prompt_text(prompt)), (self.backend.bos_token_id,)
    return bos + ids if self._adds_bos and ids[:1] != bos else ids

  def encode_response(self, prompt: str | Messages, response: str) -> tuple[int, ...]:
    """Returns the ids that the model would write after `encode_prompt`, up to its stop token.

    A chat template may put words of its own round a reply, and end it with a token of its own.
    """
    asked, written = self.prompt_text(prompt), response
    if not isinstance(prompt, str):
      chat = self._text([*prompt, {"role": "assistant", "content": response}])
      if chat.startswith(asked):  # Some templates write a past turn otherwise than an open one.
        written = chat[len(asked) :]
    # Encoded alone, a text may gain a leading space. Together, a token may span the join.
    start, both = self.encode(asked), self.encode(asked + written)
    ids = both[len(start) :] if both[: len(start)] == start else self.encode(written)
    quoted = sum(token in self.stop_ids for token in self.encode(response))
    stops = [place for place, token in enumerate(ids) if token in self.stop_ids][quoted:]
    return ids[: stops[0] + 1] if stops else ids + self.stop_ids[:1]

  def encode_exchange(self, prompt: str | Messages, response: str, chat: bool) -> tuple[int, ...]:
    """Encodes a prompt and its response whole, as reward models are given them.

    That is through the chat template alone, or else as one text with the end token. With `chat`,
    a text prompt is a user's message.
    """
    if isinstance(prompt, str) and chat and self.has_chat_template:
      prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, str) and self.has_chat_template:
      return self.encode(self._text([*prompt, {"role": "assistant", "content": response}]))
    return self.encode_prompt(as_plain_text(prompt) + response) + self.stop_ids[:1]

  def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
    """Returns the text of `ids`."""
    return self.backend.decode(
      [int(i) for i in ids],
      skip_special_tokens=not keep_special,
      clean_up_tokenization_spaces=False,
    )

  def decode_with_spans(
    self, ids: Sequence[int], skipped: Collection[int] = ()
  ) -> tuple[str, np.ndarray]:
    """Returns the text of `ids`, and where in it each one starts and ends, shape [T, 2].

    Nothing is encoded, so it holds for ids that the tokenizer would not have chosen. Tokens that
    make a character together share its span. Special and `skipped` ones have an empty span.
    """
    silent = {*skipped, *self._special_ids}
    places = [place for place, token in enumerate(ids) if token not in silent]
    kept = tuple(int(ids[place]) for place in places)
    text, spans = self.decode(kept), np.zeros((len(ids), 2), int)
    before = done = offset = 0
    for end in range(1, len(kept) + 1):
      # A token's text may depend on the one before it, as a leading space does.
      piece = self._decode_few(kept[before:end])[len(self._decode_few(kept[before:done])) :]
      whole = not piece.endswith("\ufffd") and text.startswith(piece, offset)
      if whole or end == len(kept):
        reached = offset + len(piece) if end < len(kept) else len(text)
        spans[places[done:end]] = offset, reached
        before, done, offset = done, end, reached
    quiet = np.isin(ids, list(silent))
    spans[quiet] = np.maximum.accumulate(spans[:, 1])[quiet, None]
    return text, spans

  @functools.cached_property
  def _special_ids(self) -> set[int]:
    return {i for i, token in self.backend.added_tokens_decoder.items() if token.special}

  @functools.cached_property
  def _decode_few(self) -> Callable[[tuple[int, ...]], str]:
    return functools.lru_cache(2**16)(self.decode)

  def _text(self, prompt: str | Messages, open_reply: bool = False) -> str:
    if isinstance(prompt, str):
      return prompt
    if not self.has_chat_template:
      raise UserError("The prompt is a chat, but the model's tokenizer has no chat template.")
    template = _with_fixed_date(self.backend.get_chat_template())
    if self.takes_parts:
      prompt = [{**message, "content": _parts(message.get("content") or "")} for message in prompt]
    return self.backend.apply_chat_template(
      list(prompt), chat_template=template, tokenize=False, add_generation_prompt=open_reply
    )


def _parts(content: str) -> list[dict[str, str]]:
  pieces = [piece for piece in re.split(f"({MARK})", content) if piece] or [""]
  return [{"type": "image"} if p == MARK else {"type": "text", "text": p} for p in pieces]


def as_plain_text(prompt: str | Messages) -> str:
  """Joins a chat's messages with blank lines, for a model that has no template."""
  if isinstance(prompt, str):
    return prompt
  return "\n\n".join(filter(None, (message.get("content") for message in prompt)))


@functools.cache
def _with_fixed_date(template: str) -> str:
  """The real date would change prompts overnight, and on a resume."""
  return _DATE_CALL.sub(lambda call: _TODAY.strftime(call[1]), template)


def byte_tokenizer() -> Tokenizer:
  """Returns a tokenizer with a token for each byte and an end token. It needs no download."""
  import tokenizers
  import transformers

  symbols = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
  model = tokenizers.Tokenizer(tokenizers.models.BPE({s: i for i, s in enumerate(symbols)}, []))
  model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
  model.decoder = tokenizers.decoders.ByteLevel()
  end = "<|end|>"
  return Tokenizer(
    transformers.PreTrainedTokenizerFast(tokenizer_object=model, eos_token=end, pad_token=end)
  )
