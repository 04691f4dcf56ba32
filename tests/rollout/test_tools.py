"""Tools as an environment: what the model is told, and what each kind of call gets back."""

import asyncio
import enum
import functools
import json
import threading
from typing import Literal

import numpy as np
import pytest

from rl_lm.errors import UserError
from rl_lm.rollout.calculator import calculator
from rl_lm.rollout.tools import Tools


def scale(x: float, by: int = 2, unit: Literal["m", "s"] | None = None) -> dict:
  """Multiplies."""
  return {"résultat": x * by}


def echo(text: str) -> str:
  """Repeats.

  Args:
    text: What to repeat.
  """
  if text == "exit":
    raise SystemExit(3)
  return text


async def later(text: str) -> str:
  await asyncio.sleep(0)
  return text


def call(name, **arguments):
  return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def results(tools, turn):
  return [(message["content"], message.get("failed", False)) for message in tools(None, [turn])]


def test_the_briefing_describes_each_tool_from_its_types_and_docstring():
  first, second = map(json.loads, Tools([scale, echo], briefing="{tools}").briefing.splitlines())
  assert (first["description"], first["parameters"]["required"]) == ("Multiplies.", ["x"])
  assert first["parameters"]["properties"]["by"] == {"type": "integer"}
  text = second["parameters"]["properties"]["text"]
  assert text == {"type": "string", "description": "What to repeat."}


def test_calls_are_answered_in_order_up_to_the_limit():
  tools = Tools([scale, later, "calculator"], calls_per_turn=3)
  turn = call("scale", x=3, unit=None) + call("later", text="é") + " and "
  turn += call("calculator", expression="0.1 * 30") + call("later", text="dropped")
  assert results(tools, turn) == [
    *(('{"résultat": 6}', False), ("é", False), ("3", False)),
    ("Error: Only the first 3 calls of a turn are run.", True),
  ]
  assert tools(None, ["It is 6."]) is None and tools.is_final("6") and not tools.is_final(turn)


@pytest.mark.parametrize(
  ("turn", "cause"),
  [
    ("<tool_call>scale(3)", "Write a call as"),
    ('<tool_call>{"name": "scale", "arguments": [3]}</tool_call>', "Write a call as"),
    pytest.param("<tool_call>" + "[" * 100_000, "Write a call as", id="deep"),
    (call("scales", x=1), "Did you mean 'scale'"),
    (call("scale"), "'x' is missing"),
    (call("scale", x=1, y=2), "no argument 'y'"),
    (call("scale", x="1"), "'x' must be of type number"),
    (call("scale", x=1, by=True), "'by' must be of type integer"),
    (call("scale", x=1, unit="kg"), 'one of ["m", "s"]'),
    (call("echo", text="exit"), "SystemExit: 3"),
    (call("calculator", expression="1/0"), "ZeroDivisionError"),
    (call("calculator", expression="9**9**9"), "Use only numbers"),
  ],
)
def test_a_failure_becomes_an_observation(turn, cause):
  ((text, failed),) = results(Tools([scale, echo, calculator]), turn)
  assert failed and text.startswith("Error: ") and cause in text


def test_objects_partials_and_enums_are_tools_too():
  Colour = enum.Enum("Colour", {"RED": "red"})

  class Paint:
    def __call__(self, colour: Colour, *others: int, **more: str):
      return [colour.name, np.int64(3)]

  tools = Tools([Paint(), functools.partial(scale, by=10)])
  turn = call("Paint", colour="red") + call("scale", x=1) + call("scale", x=1, by=2)
  first, second, third = results(tools, turn)
  assert (first[0], second[0]) == ('["RED", 3]', '{"résultat": 10}') and third[1]


def test_enums_and_types_hold_within_lists_and_optionals():
  Colour = enum.Enum("Colour", {"RED": "red"})

  def mix(base: Colour | None, more: list[Colour], at: tuple[int, int] = (0, 0)):
    return [base and base.name, more[0].name, type(at).__name__]

  turn = call("mix", base="red", more=["red"], at=[1, 2]) + call("mix", base=None, more=["red"])
  both, one, wrong = results(Tools([mix]), turn + call("mix", base=None, more=["tan"]))
  assert (both[0], one[0]) == ('["RED", "RED", "tuple"]', '[null, "RED", "tuple"]')
  assert "'more[0]' must be one of" in wrong[0]


def test_with_one_worker_calls_run_in_order_on_the_callers_thread():
  seen = []

  def note(n: int):
    seen.append((n, threading.current_thread()))

  Tools(note, workers=1)(None, [call("note", n=1) + call("note", n=2)])
  assert seen == [(n, threading.current_thread()) for n in (1, 2)]


def test_half_a_surrogate_pair_is_replaced():
  assert results(Tools(echo), call("echo", text="a\ud800")) == [("a?", False)]


def test_calls_run_together_and_a_hung_one_frees_its_worker():
  both, never = threading.Barrier(2), threading.Event()

  def meet(hang: bool) -> int:
    return never.wait() if hang else both.wait(60)

  assert sorted(results(Tools(meet), call("meet", hang=False) * 2)) == [("0", False), ("1", False)]
  late = results(Tools(meet, timeout=0.01, workers=1), call("meet", hang=True) * 2)
  never.set()
  assert late == [("Error: It took over 0.01 s.", True)] * 2


@pytest.mark.parametrize(
  ("functions", "message"),
  [
    ((), "one or more functions"),
    ([echo, echo], "of its own name"),
    ("calculater", "Did you mean 'calculator'"),
    ([lambda x: x], "a type on each parameter"),
  ],
)
def test_bad_tools_are_refused(functions, message):
  with pytest.raises(UserError, match=message):
    Tools(functions)


def test_a_demonstration_is_cut_after_each_run_of_calls():
  a, b = call("a"), call("b")
  assert Tools(echo).turns_of(f"So {a}\n{b}\nNow {a}Done") == [f"So {a}\n{b}", f"Now {a}", "Done"]
