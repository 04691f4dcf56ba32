"""Has the policy write variants of problems, and turns the accepted ones into examples."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rl_lm.recipes.heapa.options import PROBLEM
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.rollout.seeds import Stream
from rl_lm.sampling import Request, SamplingParams
from rl_lm.training.run import Run
from rl_lm.types import Example

_EASIEST, _HARDEST = 0.75, 1.33
# A solution would give the answer away, so the problem ends where one begins, or the next.
_END = re.compile(
  r"(?im)\bdifficulty[ *]*:|^[ *#]*(?:solution|answer)[ *]*:(?=\s*+(?!difficulty)\S)"
  r"|(?<=\S)\s*\n[ *#]*(?:new )?problem[ *]*:"
)
_ANSWER = re.compile(r"(?i)\\boxed\s*\{\s*[^\s}]|\banswer(?: is|[ *]*:)\s*\S|#### *-?[0-9]")
_RATING = re.compile(r"(?i)\bdifficulty[ *]*:[\s*]*([0-9]*\.?[0-9]+)")


class Draft(NamedTuple):
  """A variant as the policy wrote it.

  Attributes:
    problem: Empty if it wrote none, or was cut off within it.
    difficulty: Its own rating, beside the parent.
    tokens: How many it generated.
  """

  problem: str
  difficulty: float
  tokens: int


@dataclasses.dataclass(frozen=True)
class Writer:
  """Asks the policy for variants, with none of the wording that asks it for answers."""

  encode: PromptEncoder
  prompt: str
  opening: str
  max_tokens: int
  temperature: float

  def write(self, problems: Sequence[str], run: Run) -> list[Draft]:
    """Returns a draft for each problem, which is empty if the context has no room for it."""
    tokenizer, room = self.encode.tokenizer, run.decoder.arch.context_length - self.max_tokens
    bare, opening = without_wording(self.encode), tokenizer.encode(self.opening)
    contexts = (bare(Example("A variant", self.prompt.replace(PROBLEM, p))) for p in problems)
    requests = {
      place: Request(context + opening, (run.seed, Stream.VARIANTS, run.step, place))
      for place, context in enumerate(contexts)
      if len(context + opening) <= room
    }
    sampling = SamplingParams(self.max_tokens, self.temperature, stop_ids=tokenizer.stop_ids)
    drafts = [Draft("", 1.0, 0)] * len(problems)
    for place, done in zip(requests, run.generate(list(requests.values()), sampling), strict=True):
      text = tokenizer.decode([token for token in done.tokens if token not in tokenizer.stop_ids])
      drafts[place] = Draft(*read_draft(text, done.truncated), len(done.tokens))
    return drafts


def without_wording(encode: PromptEncoder) -> PromptEncoder:
  """Returns the encoder with the chat template alone."""
  return dataclasses.replace(encode, system_prompt="", instruction="")


def read_draft(text: str, truncated: bool) -> tuple[str, float]:
  """Returns the problem, and its difficulty within the paper's bounds, which is 1 if not rated."""
  end, rating = _END.search(text), _RATING.search(text)
  problem = text[: end.start()].rstrip("*# ") if end else "" if truncated else text
  return problem.strip(), min(max(float(rating[1]), _EASIEST), _HARDEST) if rating else 1.0


def gives_answer(problem: str, original: Example) -> bool:
  """Whether it states an answer in a way that the original's own wording does not explain."""
  return len(_ANSWER.findall(problem)) > len(_ANSWER.findall(problem_of(original)))


def problem_of(example: Example) -> str:
  """Returns the text that a variant replaces: the prompt, or a chat's last user message."""
  prompt = example.prompt
  return prompt if isinstance(prompt, str) else prompt[_last_question(prompt)]["content"]


def variant_of(
  original: Example, number: int, problem: str, answer: str, keep: Sequence[str] = ()
) -> Example:
  """Returns an example in the original's form.

  Columns that held the original's prompt or answer hold the new ones. Of the others only those in
  `keep` stay, since a reward that read a stale solution would go wrong unseen.
  """
  prompt: Any = problem
  if not isinstance(original.prompt, str):
    prompt, place = list(original.prompt), _last_question(original.prompt)
    prompt[place] = {**prompt[place], "content": problem}

  def rewritten(fields: Mapping[str, Any]) -> dict[str, Any]:
    new: dict[str, Any] = {}
    for name, value in fields.items():
      if isinstance(value, Mapping):
        new |= {name: inner} if (inner := rewritten(value)) else {}
      elif isinstance(value, str | list) and value in (original.prompt, problem_of(original)):
        new[name] = problem if isinstance(value, str) else prompt
      elif value is not None and str(value) == original.answer:
        new[name] = _like(value, answer)
    return new

  kept = {name: original.fields[name] for name in keep if name in original.fields}
  fields = rewritten(original.fields) | kept
  return Example(f"{original.id}/variant-{number}", prompt, answer, fields)


def _like(old: Any, answer: str) -> Any:
  """A reward that reads a column of numbers compares it with a number."""
  if isinstance(old, int | float) and re.fullmatch(r"-?[0-9]{1,300}(\.[0-9]+)?", answer):
    return float(answer) if "." in answer else int(answer)
  return answer


def _last_question(messages: Sequence[Mapping[str, Any]]) -> int:
  return max((i for i, message in enumerate(messages) if message["role"] == "user"), default=-1)
