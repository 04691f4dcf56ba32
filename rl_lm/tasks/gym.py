"""reasoning-gym's generators as tasks: `task:gym.NAME`. See docs/reasoning_gym.md.

They run in a process of their own, in the sandbox, and with a fixed hash seed, as several use sets.
"""

import ast
import dataclasses
import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from rl_lm import sandbox
from rl_lm.data.splits import split_of
from rl_lm.errors import UserError, suggest
from rl_lm.extras import missing, package_folder
from rl_lm.types import Example
from rl_lm.worker_process import WorkerProcess

_PREFIX = "task:gym."
_SCRIPT = Path(__file__).with_name("gym_main.py")
_PATIENCE = (
  300  # After so many problems in a row that are of no use, there are taken to be no more.
)


class Spec(NamedTuple):
  """A generator, with its options and the level of its curriculum, if any."""

  name: str
  options: dict[str, Any]
  level: int | None = None


class Refused(UserError):
  """The generator raised an error."""


def ask(function: str, spec: Sequence[Any], *arguments: Any) -> Any:
  """Returns what that function of `gym_main` does."""
  if not (package := package_folder("reasoning_gym")):
    raise missing("reasoning_gym", "reasoning-gym is not installed.")
  worker = _worker(package)
  with worker.exchange():
    worker.send([function, spec, *arguments])
    reply = worker.receive()
  if "refused" in reply:
    raise Refused(f"{_PREFIX}{spec[0]}: {reply['refused'].rstrip('.')}.")
  return reply["value"]


@functools.cache
def _worker(package: Path) -> WorkerProcess:
  confine = functools.partial(sandbox.confined, readable=[_SCRIPT, package])
  return WorkerProcess("reasoning-gym", _SCRIPT, list if sandbox.fault() else confine)


def check_may_run(spec: Sequence[Any], part: str) -> None:
  """Refuses a `generator` or `verifier` that runs text as Python, if there is no sandbox."""
  if part in ask("evaluating", spec):
    sandbox.require(f"The {part} of gym.{spec[0]}")


def generate(name: str, split: str, count: int, levels: Sequence[int]) -> list[Example]:
  """Returns the first `count` examples of a split, the same ones in every run.

  Args:
    name: Such as `gym.chain_sum(max_terms=3)+gym.leg_counting`.
    split: No question is in two.
    count: The generators and levels take turns to fill it.
    levels: Of each generator's curriculum, from 1. With none, it has its default settings.
  """
  specs = [s._replace(level=n) for s in _parse(name) for n in dict.fromkeys(levels) or [None]]
  known = ask("names", [""])
  for spec in specs:
    if spec.name not in known:
      raise UserError(f"reasoning-gym has no generator {spec.name!r}. {suggest(spec.name, known)}")
  seen: set[str] = set()
  streams = itertools.cycle([itertools.cycle(_examples(spec, split, seen)) for spec in specs])
  turns = tqdm(range(count), f"making {split} problems", leave=False, delay=5, mininterval=5)
  found = (next(next(streams)) for _ in turns)
  return [dataclasses.replace(e, id=f"{e.id}:{number}") for number, e in enumerate(found, 1)]


def _examples(spec: Spec, split: str, seen: set[str]) -> Iterator[Example]:
  """Yields each of the split's questions that is not yet in `seen`, which the levels share."""
  given, useless, failure = False, 0, None
  check_may_run(spec, "generator")  # Bad options show here too.
  for index in itertools.count():
    if (useless := useless + 1) > _PATIENCE:
      break
    try:
      question, answer = ask("problem", spec, index)
    except Refused as error:  # A search for a puzzle may come to nothing.
      failure = error
      continue
    if split_of(question) == split and question not in seen:
      seen.add(question)
      given, useless = True, 0
      fields = {"generator": spec.name, "level": spec.level or spec.name, "answer": answer}
      fields["gym"] = {"spec": list(spec), "index": index, "question": question}
      yield Example(f"{_PREFIX}{spec.name}/{split}", question, answer, fields)
  if not given:
    raise failure or UserError(
      f"{_PREFIX}{spec.name} has so few questions that none falls in its {split} split. Widen it."
    )


def _parse(source: str) -> list[Spec]:
  def specs(node: ast.expr) -> list[Spec]:
    match node:
      case ast.BinOp(left, ast.Add(), right):
        return specs(left) + specs(right)
      case ast.Attribute(ast.Name("gym"), name):
        return [Spec(name, {})]
      case ast.Call(ast.Attribute(ast.Name("gym"), name), [], keywords):
        options = {keyword.arg: ast.literal_eval(keyword.value) for keyword in keywords}
        return [Spec(name, json.loads(json.dumps(options)))]
    raise ValueError

  try:
    return specs(ast.parse(source, mode="eval").body)
  except (SyntaxError, ValueError, TypeError):
    raise UserError(
      f"Cannot read task:{source}. Write it as task:gym.chain_sum, or as "
      "task:gym.chain_sum(max_terms=3)+gym.leg_counting, with quotes round any text."
    ) from None
