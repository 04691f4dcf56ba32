"""Finds a good dialogue for each case: a teacher plays the doctor, and a tree search steers it."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from ml_collections import ConfigDict

from rl_lm.config import options_of
from rl_lm.errors import UserError
from rl_lm.options import check_at_least
from rl_lm.recipes.promed.cases import Case
from rl_lm.recipes.promed.dialogue import Dialogue
from rl_lm.recipes.promed.knowledge import Knowledge
from rl_lm.recipes.promed.models import frozen_model
from rl_lm.recipes.promed.patient import Consultation
from rl_lm.recipes.promed.reward import InformationGain
from rl_lm.recipes.promed.tree import Node, grow
from rl_lm.recipes.promed.weights import WEIGHTS
from rl_lm.rewards.choices import read_choice
from rl_lm.rewards.judges import Failure, Reply
from rl_lm.rollout.conversation import Budget, demonstration
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.rollout.seeds import Stream
from rl_lm.types import Episode, Example, Messages

# A case's `example`, and its tree's count of `leaves` and `failures`, with the first one's `cause`.
# It is `solved` if a path ends in the right answer. The best that fits gives `messages` and `gain`.
Record: TypeAlias = dict[str, Any]

_ASK = "\n\nDo not answer yet. Ask the patient one short question."
_CHOOSE = "\n\nReply with the letter of the right option alone."
_FAILED = "\0"  # Begins what stands for a turn that could not be had, before the cause.


@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchOptions:
  """The config's section `promed`.

  Attributes:
    cases: How many to draw and search.
    iterations: The paths walked in each one's tree.
    width: The turns sampled at a node, before it chooses among them.
    exploration: The weight of the second term of a child's score.
    bonus: What a right answer adds to a path's gain.
    temperature: The teacher's.
    turn_tokens: The most that it may write in a turn.
  """

  cases: int = 256
  iterations: int = 32
  width: int = 4
  exploration: float = 2.2
  bonus: float = 2.0
  temperature: float = 0.7
  turn_tokens: int = 64

  def __post_init__(self) -> None:
    check_at_least(1, "promed", cases=self.cases, iterations=self.iterations, width=self.width)
    check_at_least(1, "promed", turn_tokens=self.turn_tokens)
    check_at_least(0, "promed", **vars(self))


class _State(NamedTuple):
  number: int  # The case's place among those drawn, for seeds.
  example: Example
  start: Knowledge
  knowledge: Knowledge
  messages: Messages = ()

  @property
  def turns(self) -> list[str]:
    return [message["content"] for message in self.messages[::2]]

  @property
  def gain(self) -> float:
    weights = self.example.fields[WEIGHTS]
    return self.knowledge.coverage(weights) - self.start.coverage(weights)


class Search:
  """A path is worth the sum of its SIG, and `bonus` more if it ends in the right answer."""

  def __init__(
    self, config: ConfigDict, encode: PromptEncoder, patient: object, options: SearchOptions
  ) -> None:
    if not (isinstance(patient, Consultation) and config.rollout.max_turns):
      raise UserError(
        "The tree search needs rollout.environment=consultation, and a limit in rollout.max_turns. "
        "A patient of your own goes in patient.factory."
      )
    self._config, self._encode, self._options = config, encode, options
    self._dialogue = Dialogue.of(config)
    self.teacher = frozen_model(config, "teacher", "generate", "probabilities")
    self._patient = patient
    self._tracker = InformationGain(config=config, **options_of(config, "information_gain")).tracker

  def __call__(self, examples: Sequence[Example], numbers: Sequence[int]) -> list[Record]:
    """Searches cases that have their facts' weights."""
    options, starts = self._options, self._tracker.at_start(list(map(Case.of, examples)))
    roots = list(map(self._node, map(_State, numbers, examples, starts, starts)))
    grow(roots, self._draw, self._extend, options.iterations, options.width, options.exploration)
    return list(map(self._record, roots))

  def _draw(self, nodes: Sequence[Node], iteration: int) -> list[str]:
    """A teacher whose turn is of no use is told to ask, and failing that is made to choose."""
    states = [node.state for node in nodes]
    turns = self._written(states, iteration)
    again = [i for i, turn in enumerate(turns) if not turn and self._may_ask(states[i])]
    for i, turn in zip(
      again, self._written([states[i] for i in again], iteration, _ASK), strict=True
    ):
      turns[i] = turn
    letters = [tuple(state.start.case.options) for state in states]
    for own in sorted(set(letters)):
      if stuck := [i for i, turn in enumerate(turns) if not turn and letters[i] == own]:
        chats = [self._prompt(states[i], _CHOOSE) for i in stuck]
        for i, chances in zip(stuck, self.teacher.probabilities(chats, own), strict=True):
          failed = isinstance(chances, Failure)
          turns[i] = _FAILED + chances.cause if failed else self._answer(own[np.argmax(chances)])
    return turns

  def _written(self, states: Sequence[_State], iteration: int, demand: str = "") -> list[str]:
    if not states:
      return []
    seed = self._config.seed, Stream.DIALOGUES, iteration, bool(demand)
    replies = self.teacher.generate(
      [self._prompt(state, demand) for state in states],
      max_new_tokens=self._options.turn_tokens,
      temperature=self._options.temperature,
      seeds=[(*map(int, seed), state.number, len(state.messages)) for state in states],
    )
    return list(map(self._well_formed, states, replies))

  def _may_ask(self, state: _State) -> bool:
    return len(state.turns) + 1 < self._config.rollout.max_turns

  def _prompt(self, state: _State, demand: str) -> Messages:
    worded = self._encode.worded(state.example.prompt)
    start: Messages = [{"role": "user", "content": worded}] if isinstance(worded, str) else worded
    *earlier, last = itertools.chain(start, state.messages)
    return [*earlier, {"role": "user", "content": last["content"] + demand}]

  def _well_formed(self, state: _State, reply: Reply | Failure) -> str:
    """Returns one question or the answer, after its marker, or else nothing."""
    if isinstance(reply, Failure):
      return _FAILED + reply.cause
    turn = self._dialogue.read(reply.text)
    choice = read_choice(turn.said) if turn.answers or not turn.form else None
    if choice and choice in state.start.case.options:
      return self._answer(choice)
    if turn.answers or not self._may_ask(state):
      return ""
    is_whole = turn.question.endswith("?") or (turn.form and not reply.truncated)
    return f"{self._dialogue.question} {turn.question}" if turn.question and is_whole else ""

  def _answer(self, letter: str) -> str:
    return f"{self._dialogue.answer} {letter}"

  def _extend(self, nodes: Sequence[Node], turns: Sequence[str]) -> list[Node]:
    states, begun = [], {}
    for place, (node, turn) in enumerate(zip(nodes, turns, strict=True)):
      state = node.state
      state = state._replace(messages=(*state.messages, {"role": "assistant", "content": turn}))
      if turn.startswith(_FAILED):
        cause = f"The teacher failed: {turn.removeprefix(_FAILED)}"
        state = state._replace(knowledge=dataclasses.replace(state.knowledge, failure=cause))
      elif not self._patient.is_final(turn):
        begun[place] = self._patient.begin(state.example, state.turns)
      states.append(state)
    replies = [result()[0] for result in begun.values()]
    learnt = self._tracker.after([states[place].knowledge for place in begun], replies)
    for place, reply, knowledge in zip(begun, replies, learnt, strict=True):
      messages = (*states[place].messages, reply)
      states[place] = states[place]._replace(knowledge=knowledge, messages=messages)
    return list(map(self._node, states))

  def _node(self, state: _State) -> Node:
    if state.knowledge.failure:
      return Node(state, 0.0)
    has_answered = len(state.messages) % 2
    value = state.gain + self._options.bonus * self._is_right(state) if has_answered else None
    return Node(state, value)

  def _is_right(self, state: _State) -> bool:
    return not state.knowledge.failure and state.turns[-1] == self._answer(
      state.example.answer or ""
    )

  def _record(self, root: Node) -> Record:
    ends = [leaf.state for leaf in root.leaves()]
    causes = [state.knowledge.failure for state in ends if state.knowledge.failure]
    record = {"example": root.state.example.id, "leaves": len(ends), "failures": len(causes)}
    if causes:
      record["cause"] = causes[0]
    right = list(filter(self._is_right, ends))
    right.sort(key=lambda state: (-round(state.gain, 9), len(state.messages)))
    if best := next(filter(self._fits, right), None):
      record |= {"gain": best.gain, "messages": list(best.messages)}
    return record | {"solved": bool(right)}

  def _fits(self, state: _State) -> bool:
    episode = replayed(state.example, state.messages, self._encode, self._config)
    return len(episode.tokens) <= self._config.rollout.max_new_tokens


def replayed(
  example: Example, messages: Messages, encode: PromptEncoder, config: ConfigDict
) -> Episode:
  """Returns the episode in which the policy holds this dialogue."""
  budget = Budget(max_observation_tokens=config.rollout.max_observation_tokens)
  return demonstration(example, encode, _Replay(messages), budget)


@dataclasses.dataclass(frozen=True)
class _Replay:
  """An environment that gives the replies of a finished dialogue again."""

  messages: Messages

  def turns_of(self, text: str) -> list[str]:
    return [message["content"] for message in self.messages[::2]]

  def __call__(self, example: Example, turns: Sequence[str]) -> Messages:
    return [self.messages[2 * len(turns) - 1]]
