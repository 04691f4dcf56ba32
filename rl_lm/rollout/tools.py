"""An environment in which the policy calls typed Python functions. See docs/tools.md."""

import functools
import inspect
import json
import math
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rl_lm import signals
from rl_lm.errors import UserError, suggest
from rl_lm.rewards.awaiting import wait_for
from rl_lm.rewards.timeouts import Overdue, call_within, in_background
from rl_lm.rollout.calculator import calculator
from rl_lm.rollout.conversation import is_chat
from rl_lm.rollout.observations import between_turns
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.rollout.tool_schemas import BadCall, Tool, described
from rl_lm.types import Example, Messages
from rl_lm.user_code import resolve

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_FORM = f'{_OPEN}{{"name": NAME, "arguments": {{...}}}}{_CLOSE}'
BRIEFING = f"You can use these tools:\n{{tools}}\nTo call one, write {_FORM}"
_END_OF_CALLS = re.compile(rf"(?<={_CLOSE})(?!\s*{_OPEN})")


class Tools:
  """Answers each call in a turn with its result or its error. A turn with no call is the last.

  Args:
    functions: Or their names, with commas between: `calculator`, or `file.py:function`.
    timeout: Seconds for one call, or 0 for no limit.
    workers: The most calls that run at once. With 1 they run in order, on the sampler's thread.
    calls_per_turn: Further ones get an error.
    briefing: What the system message says of them. `{tools}` stands for their JSON schemas.
  """

  def __init__(
    self,
    functions: str | Sequence[str | Callable[..., Any]] = (),
    *,
    timeout: float = 30.0,
    workers: int = 16,
    calls_per_turn: int = 4,
    briefing: str = BRIEFING,
  ) -> None:
    if min(workers, calls_per_turn) < 1 or not 0 <= timeout < math.inf:
      raise UserError(
        "tools.workers and tools.calls_per_turn must be at least 1, and tools.timeout at least 0."
      )
    if isinstance(functions, str):
      functions = [name.strip() for name in functions.split(",") if name.strip()]
    elif callable(functions):
      functions = [functions]
    built_in = {"calculator": calculator}
    self.functions = [
      f if callable(f) else resolve("tools.functions", f, built_in) for f in functions
    ]
    self._tools = {t.schema["name"]: t for t in map(described, self.functions)}
    if not 0 < len(self._tools) == len(self.functions):
      raise UserError("tools.functions must list one or more functions, each of its own name.")
    self._timeout, self._most, self._free = timeout, calls_per_turn, threading.Semaphore(workers)
    schemas = "\n".join(json.dumps(t.schema, ensure_ascii=False) for t in self._tools.values())
    self.concurrent = workers > 1
    self.briefing = briefing.replace("{tools}", schemas)

  def check_model(self, encode: PromptEncoder, example: Example) -> None:
    """Refuses now a tokenizer or template that would fail only at the first call."""
    tokenizer = encode.tokenizer
    if _OPEN not in tokenizer.decode(tokenizer.encode(_OPEN)):
      raise UserError(
        f"This tokenizer drops {_OPEN} as a special token, so no call would be seen. Set its "
        '"special" to false in tokenizer.json and tokenizer_config.json.'
      )
    between_turns([_failure("", "")], tokenizer, chat=is_chat(example, encode), closed=True)

  def is_final(self, turn: str) -> bool:
    """Whether it calls nothing."""
    return _OPEN not in turn

  def turns_of(self, text: str) -> list[str]:
    """Cuts a demonstration after each run of calls."""
    return [turn.strip() for turn in _END_OF_CALLS.split(text) if turn.strip()] or [text]

  def __call__(self, example: Example, turns: Sequence[str]) -> Messages | None:
    calls = calls_in(turns[-1])
    tasks = [functools.partial(self._result, call) for call in calls[: self._most]]
    results = [
      task() for task in ([in_background(t).result for t in tasks] if self.concurrent else tasks)
    ]
    if len(calls) > self._most:
      results.append(_failure("", f"Only the first {self._most} calls of a turn are run."))
    return results or None

  def _result(self, call: str) -> dict[str, Any]:
    name = ""
    try:
      name, arguments = self._parsed(call)
      with self._free:
        run = functools.partial(_as_text, self._tools[name], arguments)
        return {"role": "tool", "name": name, "content": call_within(self._timeout, run, name)}
    except BadCall as error:
      return _failure(name, str(error))
    except Overdue:
      return _failure(name, f"It took over {self._timeout:g} s.")
    except signals.Terminated:
      raise
    except (Exception, SystemExit) as error:
      return _failure(name, f"{type(error).__name__}: {error}")

  def _parsed(self, text: str) -> tuple[str, dict[str, Any]]:
    try:
      call = json.loads(text)
    except (ValueError, RecursionError):
      call = None
    match call:
      case {"name": str(name), **rest} if isinstance(given := rest.get("arguments", {}), dict):
        if name not in self._tools:
          raise BadCall(f"There is no tool {name!r}. {suggest(name, self._tools)}")
        return name, self._tools[name].checked(given)
    raise BadCall(f"Write a call as {_FORM}")


def calls_in(turn: str) -> list[str]:
  """Returns the text of each call, well-formed or not."""
  return [text.partition(_CLOSE)[0] for text in turn.split(_OPEN)[1:]]


def written_call(name: str, arguments: Mapping[str, Any]) -> str:
  """Returns a call as the policy should write it."""
  return f"{_OPEN}{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}{_CLOSE}"


def _failure(name: str, cause: str) -> dict[str, Any]:
  return {"role": "tool", "name": name, "content": f"Error: {_encodable(cause)}", "failed": True}


def _as_text(tool: Tool, arguments: Mapping[str, Any]) -> str:
  result = tool.function(**arguments)
  if inspect.isawaitable(result):
    result = wait_for(result, "tools")
  if not isinstance(result, str):
    result = json.dumps(result, ensure_ascii=False, default=_plain)
  return _encodable(result)


def _plain(value: Any) -> Any:
  return value.tolist() if hasattr(value, "tolist") else str(value)


def _encodable(text: str) -> str:
  """JSON can spell half a surrogate pair, which no tokenizer takes."""
  return text.encode(errors="replace").decode()
