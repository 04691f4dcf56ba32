"""The work that every trainer is given, and the clock that times it.

The peers run in environments of their own, so this imports only the standard library.
"""

import dataclasses
import functools
import itertools
import json
import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 1e-6

_PROSE = (
  "A lighthouse keeper wrote down the weather each evening, then climbed the stairs to trim the "
  "lamp. Boats came in late that autumn, and the market opened before dawn to sell what they "
  "had caught. "
)


@dataclasses.dataclass(frozen=True)
class Workload:
  """Full-parameter float32 GRPO with AdamW, no KL, temperature 1 and one update per batch.

  Attributes:
    prompt_tokens: The exact length of each prompt, with responses of exactly `new_tokens`.
      0 means short chat questions, whose responses stop when they like.
  """

  prompt_tokens: int
  new_tokens: int
  prompts_per_step: int = 2
  group_size: int = 8
  steps: int = 3

  @property
  def ragged(self) -> bool:
    """Whether responses may stop early."""
    return not self.prompt_tokens

  def prompts(self, tokenizer: Any) -> list[str]:
    """Returns a different prompt for each place in each step, with any template applied."""
    return [self._prompt(n, tokenizer) for n in range(self.prompts_per_step * self.steps)]

  def _prompt(self, number: int, tokenizer: Any) -> str:
    if self.ragged:
      chat = [{"role": "user", "content": f"What is {17 + number} + {25 + 3 * number}?"}]
      return tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    ids = tokenizer.encode(f"Entry {number + 1}. " + _PROSE * (self.prompt_tokens // 30 + 1))
    text = tokenizer.decode(ids[: self.prompt_tokens])
    assert len(tokenizer.encode(text)) == self.prompt_tokens
    return text


WORKLOADS = {
  "fixed": Workload(prompt_tokens=128, new_tokens=64),
  "ragged": Workload(prompt_tokens=0, new_tokens=192),
  "long_prompt": Workload(prompt_tokens=512, new_tokens=32),
  "fixed_10x_prompts": Workload(prompt_tokens=128, new_tokens=64, prompts_per_step=20),
  "fixed_10x_length": Workload(prompt_tokens=128, new_tokens=640),
}


def spread_reward(completions: Sequence[str]) -> list[float]:
  """The share of spaces. Even equal texts differ a little, so no trainer can skip a group."""
  return [text.count(" ") / (len(text) + 1) + i % 2 * 1e-3 for i, text in enumerate(completions)]


class Trial:
  """One trainer's run, as the benchmark's command describes it in the first argument."""

  def __init__(self) -> None:
    order = json.loads(sys.argv[1])
    self.workload, self.settings = Workload(**order["workload"]), order["settings"]
    self.tokens: list[int] = []
    self.sampling_seconds: list[float] = []
    self._ends = [order["launched"]]

  def prompts(self, tokenizer: Any) -> list[str]:
    """Returns the workload's prompts, and notes their length."""
    prompts = self.workload.prompts(tokenizer)
    self._prompt_tokens = sum(len(tokenizer.encode(p)) for p in prompts) / self.workload.steps
    return prompts

  def timing(self, generate: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the function that samples a step's responses, to time it."""

    @functools.wraps(generate)
    def timed(*args: Any, **kwargs: Any) -> Any:
      start, result = time.time(), generate(*args, **kwargs)
      self.sampling_seconds.append(time.time() - start)
      return result

    return timed

  def end_step(self) -> None:
    """Call once each step's update has finished."""
    self._ends.append(time.time())

  def report(self, version: str) -> None:
    """Prints the result as the last line. The first step includes start-up and compilation."""
    work = self.workload
    first, *later = (end - start for start, end in itertools.pairwise(self._ends))
    full = work.prompts_per_step * work.group_size * work.new_tokens
    assert len(self.tokens) == len(self.sampling_seconds) == len(later) + 1 == work.steps
    assert work.ragged or set(self.tokens) == {full}, self.tokens
    result = {
      "version": version,
      "first_step_seconds": first,
      "step_seconds": statistics.mean(later),
      "sampling_seconds": statistics.mean(self.sampling_seconds[1:]),
      "prompt_tokens_per_step": self._prompt_tokens,
      "tokens_per_step": statistics.mean(self.tokens[1:]),
      "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    }
    print(json.dumps(result), flush=True)
