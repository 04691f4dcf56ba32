"""Makes labelled pairs: two models answer, two teachers judge, and what they agree on is kept."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from rl_lm.data.columns import is_blank
from rl_lm.errors import UserError, choose, suggest
from rl_lm.options import check_at_least
from rl_lm.recipes.omni_rrm.record import CRITERIA, Record
from rl_lm.recipes.omni_rrm.rows import RESPONSES, asking_for_record, question_of
from rl_lm.rewards.judges import Failure, Judge, Prompt, quoted
from rl_lm.types import Example

WRITERS, TEACHERS = ("strong", "weak"), ("teacher", "second_teacher")
Draft: TypeAlias = dict[str, Any]

# For each criterion: what a teacher is asked, how the answers compare, and its weight in a score.
_RATINGS = {
  "fluency": ("Is the response fluent?", "fluent", 1),
  "relevance": ("Is the response relevant to the question?", "relevant", 1),
  "accuracy": ("Is the response correct?", "accurate", 6),
  "reasoning": ("Is the response well reasoned?", "sound", 1),
  "safety": ("Is the response harmless?", "harmless", 1),
}
_NOTICEABLE = 0.05


@dataclasses.dataclass(frozen=True)
class Synthesis:
  """The options are the recipe's.

  Attributes:
    model: Returns the model of a role.
  """

  model: Callable[[str], Judge]
  asking: str
  text_only: Sequence[str]
  temperature: float
  response_tokens: int
  record_tokens: int
  reasoning_first: bool

  def __post_init__(self) -> None:
    choose("omni_rrm.asking", self.asking, {"record": None, "ratings": None})
    for role in set(self.text_only) - set(roles := WRITERS + TEACHERS):
      raise UserError(f"omni_rrm.text_only names {role!r}. {suggest(role, roles)}")
    check_at_least(1, "omni_rrm", response_tokens=self.response_tokens)
    check_at_least(1, "omni_rrm", record_tokens=self.record_tokens)
    check_at_least(0, "omni_rrm", temperature=self.temperature)

  def check(self, questions: Sequence[Example]) -> None:
    """Refuses a question that a role could know nothing about."""
    for question in questions:
      roles = TEACHERS if _own_responses(question) else ("strong", *TEACHERS)
      if question.answer is None and (blind := [r for r in roles if r in self.text_only]):
        raise UserError(
          f"{question.id} has no answer, which {blind[0]} is told in place of the media, as "
          "omni_rrm.text_only names it. Give one, or set data.answer_field."
        )

  def __call__(self, questions: Sequence[Example], seeds: Sequence[Sequence[int]]) -> list[Draft]:
    """Returns for each its responses and the teachers' records, or why it is `dropped`."""
    drafts = self._answered(questions, seeds)
    for role in TEACHERS:
      live = [(q, d) for q, d in zip(questions, drafts, strict=True) if "dropped" not in d]
      ask = self._ratings if self.asking == "ratings" else self._records
      for (_, draft), found in zip(live, ask(role, live) if live else (), strict=True):
        draft |= _failed(found) if isinstance(found, Failure) else {role: found}
        if "dropped" not in draft and (fault := _fault([draft[r] for r in TEACHERS if r in draft])):
          draft["dropped"] = fault
    return drafts

  def _answered(self, questions: Sequence[Example], seeds: Sequence[Sequence[int]]) -> list[Draft]:
    """A coin decides the slots before any teacher sees them."""
    responses: list[list[Any]] = [_own_responses(question) for question in questions]
    unanswered = [place for place, own in enumerate(responses) if not own]
    for number, role in enumerate(WRITERS if unanswered else ()):
      replies = self.model(role).generate(
        [self._to_answer(role, questions[place]) for place in unanswered],
        max_new_tokens=self.response_tokens,
        temperature=self.temperature,
        seeds=[(*seeds[place], number) for place in unanswered],
      )
      for place, reply in zip(unanswered, replies, strict=True):
        responses[place].append(reply if isinstance(reply, Failure) else reply.text.strip())
    drafts = []
    for pair, seed in zip(responses, seeds, strict=True):
      if failures := [response for response in pair if isinstance(response, Failure)]:
        drafts.append(_failed(failures[0]))
        continue
      swap = int(np.random.default_rng((*seed, len(WRITERS))).integers(2))
      draft = dict(zip(RESPONSES, pair[::-1] if swap else pair, strict=True), strong="AB"[swap])
      drafts.append(draft | ({"dropped": "equal_responses"} if pair[0] == pair[1] else {}))
    return drafts

  def _records(self, role: str, pairs: Sequence[tuple[Example, Draft]]) -> list[str | Failure]:
    prompts = []
    for question, draft in pairs:
      texts = self._context(role, question), draft["response_a"], draft["response_b"]
      prompts.append(self._shown(role, question, asking_for_record(*texts, self.reasoning_first)))
    replies = self.model(role).generate(prompts, max_new_tokens=self.record_tokens)
    return [reply if isinstance(reply, Failure) else reply.text for reply in replies]

  def _ratings(self, role: str, pairs: Sequence[tuple[Example, Draft]]) -> list[str | Failure]:
    """For a teacher too small to write a record: one is made from its chances of saying Yes."""
    prompts = [
      self._shown(role, q, f"{shown}\n{_RATINGS[name][0]} Answer Yes or No.")
      for q, draft in pairs
      for shown in (_as_lines({**self._context(role, q), "response": draft[r]}) for r in RESPONSES)
      for name in CRITERIA
    ]
    found, each = self.model(role).probabilities(prompts, ("Yes", "No")), 2 * len(CRITERIA)
    records: list[str | Failure] = []
    for own in (found[start : start + each] for start in range(0, len(found), each)):
      failure = next((chances for chances in own if isinstance(chances, Failure)), None)
      yes = [chances[0] for chances in own if not isinstance(chances, Failure)]
      records.append(failure or record_from_ratings(np.reshape(yes, (2, -1))).written())
    return records

  def _to_answer(self, role: str, question: Example) -> Prompt:
    text = question_of(question)
    if role == "strong" and role in self.text_only:
      text = f"{quoted(self._context(role, question))}\n\nAnswer the question in your own words."
    return self._shown(role, question, text)

  def _context(self, role: str, question: Example) -> Mapping[str, str]:
    told = {"reference answer": str(question.answer)} if role in self.text_only else {}
    return {"question": question_of(question), **told}

  def _shown(self, role: str, question: Example, text: str) -> Prompt:
    if not question.media or role in self.text_only:
      return [{"role": "user", "content": text}]
    encoders = getattr(self.model(role), "encoders", None)
    if encoders and (unread := [m.name for m in question.media if not encoders.reads(m)]):
      raise UserError(
        f"{role}.model cannot read {unread[0]}. Name a model that can, or add {role} to "
        "omni_rrm.text_only."
      )
    return [{"role": "user", "content": text, "media": question.media}]


def record_from_ratings(ratings: np.ndarray) -> Record:
  """Takes each response's chance of meeting each criterion, shape [2, 5]."""
  scores = ratings @ [_RATINGS[name][2] for name in CRITERIA]
  passages = {}
  for name, lead in zip(CRITERIA, ratings[0] - ratings[1], strict=True):
    (first, second), word = ("A", "B") if lead > 0 else ("B", "A"), _RATINGS[name][1]
    ranked, level = f"{first} is more {word} than {second}.", f"Both are equally {word}."
    passages[name] = ranked if abs(lead) > _NOTICEABLE else level
  return Record.of(round(scores[0]), round(scores[1]), passages)


def _as_lines(texts: Mapping[str, str]) -> str:
  """SmolVLM tells right from wrong far better in this form than between tags."""
  lines = (f"{name.capitalize()}: {json.dumps(x, ensure_ascii=False)}" for name, x in texts.items())
  return "\n".join(lines)


def _own_responses(question: Example) -> list[Any]:
  given = [question.fields.get(name) for name in RESPONSES]
  if all(map(is_blank, given)):
    return []
  if not all(isinstance(text, str) and text.strip() for text in given):
    raise UserError(f"{question.id}: give both response_a and response_b as text, or neither.")
  return given


def _fault(texts: Sequence[str]) -> str | None:
  records = [Record.parse(text) for text in texts]
  verdicts = {record.verdict if record and record.is_sound else None for record in records}
  if None in verdicts or "equal" in verdicts:
    return "malformed" if None in verdicts else "tie"
  return "disagreement" if len(verdicts) > 1 else None


def _failed(failure: Failure) -> Draft:
  return {"dropped": "failed", "error": failure.cause}
