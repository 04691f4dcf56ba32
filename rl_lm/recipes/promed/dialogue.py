"""The wording of a consultation, and the reading of the doctor's turns."""

import dataclasses
import re
from typing import NamedTuple

from ml_collections import ConfigDict

from rl_lm.config import options_of
from rl_lm.errors import UserError
from rl_lm.options import from_options
from rl_lm.rewards.choices import read_choice


class Turn(NamedTuple):
  """One of the doctor's.

  Attributes:
    answers: Whether its first marker is the answer's. Any other turn goes to the patient.
    form: 1 if it starts with its marker, 0.5 if that comes later, and 0 if it has none.
    said: What follows the marker.
  """

  answers: bool
  form: float
  said: str

  @property
  def question(self) -> str:
    """The first question that it asks, or else its first line."""
    lines = self.said.split("\n")
    asking = next((line for line in lines if "?" in line), lines[0])
    return "".join(asking.partition("?")[:2]).strip()

  @property
  def choice(self) -> str | None:
    """The letter that it answers with, if that is clear."""
    return read_choice(self.said) if self.answers else None


@dataclasses.dataclass(frozen=True)
class Dialogue:
  """The config's section `dialogue`.

  Attributes:
    question: The marker that begins a question, in any case.
    answer: Likewise for the answer.
    briefing: For the doctor's system message. `{question}` and `{answer}` stand for the markers,
      and `{limit}` for the most questions.
    unknown: What the patient says where the facts have no answer.
    last_call: Follows the reply to the last question that is allowed.
  """

  question: str = "question:"
  answer: str = "answer:"
  briefing: str = (
    "You are a doctor, and know only part of this case. You may ask the patient {limit} "
    'questions. In each turn, write either "{question}" and one question, or "{answer}" and the '
    "letter of the right option."
  )
  unknown: str = "I don't know."
  last_call: str = " No questions are left. Give your answer."

  @classmethod
  def of(cls, config: ConfigDict | None) -> "Dialogue":
    """Returns the config's, with defaults for what it leaves out."""
    found = from_options(cls, "dialogue", options_of(config, "dialogue") if config else {})
    question, answer = found.question.lower(), found.answer.lower()
    if question in answer or answer in question or any(m != m.strip() for m in (question, answer)):
      raise UserError(
        "dialogue.question and dialogue.answer must be two markers with no space around, neither "
        "of which holds the other."
      )
    if not found.unknown.strip():
      raise UserError("dialogue.unknown is empty. Give the patient something to say.")
    return found

  def briefed(self, max_turns: int) -> str:
    """Returns the briefing for a doctor with so many turns, or with no limit if that is 0."""
    limit = f"at most {max_turns - 1}" if max_turns else "any number of"
    texts = {"question": self.question, "answer": self.answer, "limit": limit}
    return re.sub(r"\{(question|answer|limit)\}", lambda found: texts[found[1]], self.briefing)

  def read(self, text: str) -> Turn:
    """Reads a turn."""
    text = text.strip()
    if not (found := re.search(self._markers, text, re.IGNORECASE)):
      return Turn(False, 0.0, text)
    return Turn(bool(found["answer"]), 0.5 if found.start() else 1.0, text[found.end() :].strip())

  def turns_of(self, text: str) -> list[str]:
    """Cuts a demonstration before each line that starts with a marker."""
    before = f"\n(?={re.escape(self.question)}|{re.escape(self.answer)})"
    return [turn.strip() for turn in re.split(before, text.strip(), flags=re.IGNORECASE)]

  @property
  def _markers(self) -> str:
    return f"{re.escape(self.question)}|(?P<answer>{re.escape(self.answer)})"
