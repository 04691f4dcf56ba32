"""Turns a pair of responses into the judge's question, and into a scripted episode."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from rl_lm.data.columns import is_blank
from rl_lm.data.pairs import preference_pair
from rl_lm.data.rows import OddRow
from rl_lm.errors import UserError
from rl_lm.rewards.judges import Prompt, quoted
from rl_lm.rewards.judges.cache import fingerprint
from rl_lm.rewards.judges.quoting import without_template_tokens
from rl_lm.rollout.tools import written_call
from rl_lm.types import Example

SLOTS = ("A", "B")
_PLACE = re.compile(r"\{(question|a|b)\}")
_QUERY_WORDS = 32


class JudgedPair:
  """A row function for pairs in any usual layout. `answer` is the slot of the better response.

  Args:
    template: The prompt, with `{question}`, `{a}` and `{b}`. By default each is quoted in tags.
    config: Its `data.prompt_field` names the question's column.
  """

  writes_prompt = True

  def __init__(self, template: str = "", *, config: ConfigDict | None = None) -> None:
    if template and {*_PLACE.findall(template)} != {"question", "a", "b"}:
      raise UserError("judged_pair.template must hold each of {question}, {a} and {b}.")
    self._template, self._field = template, config.data.prompt_field if config else ""

  def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
    return self.placed(preference_pair(row, self._field))

  def placed(self, pair: Mapping[str, Any]) -> dict[str, Any]:
    """A hash of the texts picks the slots, so that no order in a file gives the label away."""
    if pair.get("probability") == 0.5:
      raise OddRow("a label that is a tie")
    question, responses = _as_text(pair["prompt"]), [pair["chosen"], pair["rejected"]]
    swapped = int(fingerprint([question, responses]), 16) % 2
    prompt = self.prompt(question, *(responses[::-1] if swapped else responses))
    return {**pair, "question": question, "prompt": prompt, "answer": SLOTS[swapped]}

  def prompt(self, question: Prompt, a: str, b: str) -> str:
    """Returns what the judge is shown."""
    question, a, b = map(without_tags, (_as_text(question), a, b))
    if not self._template:
      return quoted({"question": question, "response A": a, "response B": b})
    texts = {"question": question, "a": a, "b": b}
    return _PLACE.sub(lambda place: texts[place[1]], self._template)


def tool_of(example: Example) -> str:
  """Returns the tool whose corpus settles the pair, or nothing if none is named."""
  return "" if is_blank(tool := example.fields.get("tool")) else str(tool)


def query_for(question: str) -> str:
  """Returns what a scripted judge searches for."""
  return without_tags(" ".join(question.split()[:_QUERY_WORDS]))


def scripted(example: Example, searches: bool) -> Example:
  """Makes its answer an episode: a search if it names a tool, any `evidence`, and the verdict."""
  call, evidence = "", example.fields.get("evidence")
  if searches and (tool := tool_of(example)):
    call = written_call(tool, {"query": query_for(example.fields["question"])})
  said = "" if is_blank(evidence) else f"{without_tags(str(evidence))}\n"
  return dataclasses.replace(example, answer=f"{call}{said}<answer>{example.answer}</answer>")


def without_tags(text: str) -> str:
  """A judge that quotes such a text has then neither made a call nor given a verdict."""
  return without_template_tokens(text).replace("<answer>", "< answer>")


def _as_text(prompt: Prompt) -> str:
  if isinstance(prompt, str):
    return prompt
  if len(prompt) == 1:
    return prompt[0].get("content") or ""
  return "\n\n".join(f"{m['role']}: {m.get('content') or ''}" for m in prompt)
