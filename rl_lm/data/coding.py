"""Coding problems in the layouts of MBPP and HumanEval."""

import ast
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from rl_lm.errors import UserError

DECLARATIONS = ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom
_RUN_TEST_CASE = (
  "import unittest; ran = unittest.TestLoader().loadTestsFromTestCase({})"
  ".run(unittest.TestResult()); assert ran.testsRun and ran.wasSuccessful()"
)


class UnitTests(NamedTuple):
  """How a row is tested.

  Attributes:
    stub: The start of the program that the row gives. The tests may use its helpers.
    entries: Names that are the program's even where Python or the stub has them too.
    setup: Runs before the tests.
    tests: Each passes if it raises nothing.
  """

  stub: str
  entries: tuple[str, ...]
  setup: str
  tests: tuple[str, ...]


def unit_tests(row: Mapping[str, Any]) -> UnitTests:
  """Reads HumanEval's `test` and `entry_point`, or MBPP's `test_list`."""
  if _text(row, "entry_point") and _text(row, "test"):
    found = _for_entry_point(row)
  elif tests := _lines(row, "test_list"):
    found = _for_test_list(row, tests)
  else:
    raise UserError(
      "it has no unit tests. Give a list `test_list` as MBPP does, or `test` and `entry_point` as "
      "HumanEval does."
    )
  for code in (found.setup, *found.tests):
    if not parsed(code):
      raise UserError(f"this part of its tests is not Python: {code!r:.80}")
  for test in found.tests:  # One that only computes a comparison would pass any program.
    if not re.search(
      r"assert|raise", test if found.tests == _lines(row, "test_list") else row["test"]
    ):
      raise UserError(f"this test asserts nothing: {test!r:.80}")
  return found


def _for_test_list(row: Mapping[str, Any], tests: tuple[str, ...]) -> UnitTests:
  for test in tests:
    if _only_declares(test):
      raise UserError(f"this test runs nothing: {test!r:.80}")
  code, used = _text(row, "code"), names_in(*tests)
  entries = tuple(node.name for node in _definitions(code) if node.name in used)
  # Left to the program, a checker such as `isclose` could be its own.
  borrowed = _imports_of(code, used - set(entries)) if entries else []
  setup = [*borrowed, *_lines(row, "test_imports"), _text(row, "test_setup_code")]
  return UnitTests("", entries, "\n".join(setup), tests)


def _for_entry_point(row: Mapping[str, Any]) -> UnitTests:
  """`test` may define `check`, functions named `test...` or TestCases, or just assert."""
  entry, code, stub = row["entry_point"], row["test"], row.get("stub", row.get("prompt"))
  if not entry.isidentifier():
    raise UserError(f"its entry_point, {entry!r:.60}, must be the name of a function or a class.")
  if not isinstance(stub, str) or not any(node.name == entry for node in _definitions(whole(stub))):
    stub = ""
  calls = []
  for node in _definitions(code):
    if isinstance(node, ast.ClassDef):
      if any(ast.unparse(base).endswith("TestCase") for base in node.bases):
        calls.append(_RUN_TEST_CASE.format(node.name))
      elif node.name.startswith("Test") and re.search(r"\bdef test", ast.unparse(node)):
        raise UserError(f"its class {node.name} would not run. Make it a unittest.TestCase.")
    elif node.name == "check" or node.name.startswith("test"):
      is_helper = len(node.args.args) - len(node.args.defaults) > 1
      calls += [] if is_helper else [f"{node.name}({entry * bool(node.args.args)})"]
  if calls:
    return UnitTests(stub, (entry,), code, tuple(calls))
  if _only_declares(code):
    raise UserError("its `test` runs nothing. Name its function `check`, or `test_...`.")
  return UnitTests(stub, (entry,), "__name__ = '__main__'", (code,))


def _only_declares(code: str) -> bool:
  """Whether it is Python that calls and asserts nothing outside its definitions."""
  if not (module := parsed(code)):
    return False
  run = (node for top in module.body if not isinstance(top, DECLARATIONS) for node in ast.walk(top))
  return not any(isinstance(node, ast.Call | ast.Assert | ast.Raise) for node in run)


def _imports_of(code: str, names: set[str]) -> list[str]:
  """Returns a statement for each of the names that the code imports."""
  statements = []
  for node in module.body if (module := parsed(code)) else []:
    if isinstance(node, ast.Import | ast.ImportFrom):
      origin = f"from {node.module} " if isinstance(node, ast.ImportFrom) else ""
      bound = (name for name in node.names if (name.asname or name.name.split(".")[0]) in names)
      statements += [f"{origin}import {ast.unparse(name)}" for name in bound]
  return statements


def whole(stub: str) -> str:
  """Gives a body to a stub that ends on its function's signature."""
  return stub if parsed(stub) else f"{stub.rstrip()} pass"


def names_in(*sources: str) -> set[str]:
  """Returns the variables that some Python reads."""
  nodes = (node for code in sources for node in ast.walk(parsed(code) or ast.Pass()))
  return {node.id for node in nodes if isinstance(node, ast.Name)}


def coding_task(row: dict[str, Any]) -> dict[str, Any]:
  """A row function that words the `prompt`, and makes any reference solution the `answer`."""
  tests = unit_tests(row)
  asked = next((row[name] for name in ("text", "prompt", "question") if row.get(name)), None)
  if not isinstance(asked, str):
    raise UserError("it has no text in a column `text`, `prompt` or `question`.")
  if tests.stub:
    prompt = f"Complete this Python function, and write it whole.\n\n{_fenced(tests.stub)}"
  elif row.get("test_list"):  # Only a test names the function.
    prompt = f"{asked}\n\nYour Python code must pass tests such as:\n\n{tests.tests[0]}"
  else:
    prompt = f"{asked}\n\nWrite it in Python, as the function {tests.entries[0]}."
  solution = _text(row, "code") or _text(row, "canonical_solution")
  answer = solution and _fenced(solution if row.get("code") else tests.stub + solution)
  return {**row, "stub": tests.stub, "prompt": prompt, "answer": answer or None}


vars(coding_task).update(writes_prompt=True)


def sum_as_code(row: dict[str, Any]) -> dict[str, Any]:
  """A row function that makes one of the built-in sums the smallest of coding problems."""
  return {**row, "answer": f"x={row['answer']}", "test_list": [f"assert x == {row['answer']}"]}


def _fenced(code: str) -> str:
  lines = code.replace("\r\n", "\n").strip("\n").rstrip()
  return f"```python\n{lines}\n```"


def _lines(row: Mapping[str, Any], column: str) -> tuple[str, ...]:
  """A table's cell holds the list as text."""
  if isinstance(lines := row.get(column) or [], str):
    try:
      lines = ast.literal_eval(lines)
    except (SyntaxError, ValueError):
      lines = None
  if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
    raise UserError(f"{column!r} must be a list of Python statements, but is {row[column]!r:.60}")
  return tuple(lines)


def _text(row: Mapping[str, Any], column: str) -> str:
  if not isinstance(text := row.get(column) or "", str):
    raise UserError(f"{column!r} must be text, but is {text!r:.60}")
  return text


def parsed(code: str) -> ast.Module | None:
  """Returns its syntax tree, or None if it is not Python."""
  try:
    return ast.parse(code)
  except (SyntaxError, ValueError, RecursionError, MemoryError):
    return None


def _definitions(code: str) -> list[ast.FunctionDef | ast.ClassDef]:
  body = module.body if (module := parsed(code)) else []
  return [node for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
