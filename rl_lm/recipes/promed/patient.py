"""The environment: a model that plays the patient, and answers from the case's facts alone."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future

from ml_collections import ConfigDict

from rl_lm import hosts
from rl_lm.errors import UserError
from rl_lm.options import check_at_least
from rl_lm.recipes.promed.cases import Case
from rl_lm.recipes.promed.dialogue import Dialogue
from rl_lm.recipes.promed.models import frozen_model
from rl_lm.recipes.teachers import check_ready
from rl_lm.rewards.judges import Failure
from rl_lm.rollout.conversation import is_chat
from rl_lm.rollout.observations import between_turns
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.types import Example, Messages

# The case's facts, and what the doctor asks.
_Question = tuple[tuple[str, ...], str]


class Consultation:
  """Has the section `patient` reply to each turn but the answer.

  A reply that could not be had has its cause under `failed`, and costs the episode its reward.

  Args:
    config: Has the sections `patient` and `dialogue`.
    reply_tokens: The most that the patient may write.
  """

  def __init__(self, *, config: ConfigDict, reply_tokens: int = 64) -> None:
    check_at_least(1, "consultation", reply_tokens=reply_tokens)
    self._dialogue, self._max_turns = Dialogue.of(config), config.rollout.max_turns
    self._patient, self._reply_tokens = frozen_model(config, "patient", "generate"), reply_tokens
    self._waiting: dict[_Question, Future[str | Failure]] = {}
    self.briefing = self._dialogue.briefed(self._max_turns)

  def check_model(self, encode: PromptEncoder, example: Example) -> None:
    """Refuses now what would fail only at the first question."""
    reply = [{"role": "user", "content": self._dialogue.unknown}]
    between_turns(reply, encode.tokenizer, chat=is_chat(example, encode), closed=True)
    hosts.on_first(lambda: check_ready(self._patient))
    if cause := hosts.on_first(lambda: self(example, ["How are you?"]))[0].get("failed"):
      raise UserError(f"The patient failed on {example.id}: {cause}")

  def is_final(self, turn: str) -> bool:
    """Whether it is the answer."""
    return self._dialogue.read(turn).answers

  def turns_of(self, text: str) -> list[str]:
    """Cuts a demonstration into the doctor's turns."""
    return self._dialogue.turns_of(text)

  def __call__(self, example: Example, turns: Sequence[str]) -> Messages:
    return self.begin(example, turns)()

  def begin(self, example: Example, turns: Sequence[str]) -> Callable[[], Messages]:
    """Notes the question. Asking for one reply has the patient write all that wait, as a batch."""
    question = Case.of(example).facts, self._dialogue.read(turns[-1]).question
    reply = self._waiting.setdefault(question, Future())
    ending = self._dialogue.last_call if len(turns) + 1 == self._max_turns else ""

    def result() -> Messages:
      if not reply.done():
        self._answer_waiting()
      if isinstance(text := reply.result(), Failure):
        return [{"role": "user", "content": self._dialogue.unknown + ending, "failed": text.cause}]
      return [{"role": "user", "content": text + ending}]

    return result

  def _answer_waiting(self) -> None:
    prompts = [self._prompt(*question) for question in self._waiting]
    replies = self._patient.generate(prompts, max_new_tokens=self._reply_tokens)
    for waiting, reply in zip(self._waiting.values(), replies, strict=True):
      failed = isinstance(reply, Failure)
      waiting.set_result(reply if failed else reply.text.strip() or self._dialogue.unknown)
    self._waiting = {}

  def _prompt(self, facts: Sequence[str], question: str) -> Messages:
    # The checker never sees the question, so a bare "yes" would tell it nothing.
    task = (
      "You answer a doctor's questions about a patient, by repeating the facts below that answer "
      "them, in full sentences. Tell at most two. If none answers it, or it asks for nothing in "
      f"particular, say: {self._dialogue.unknown}"
    )
    system = "\n".join([task, "", *facts])
    return [{"role": "system", "content": system}, {"role": "user", "content": question or "?"}]
