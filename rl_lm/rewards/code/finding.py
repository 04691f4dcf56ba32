"""Finds the program in a response."""

import ast
import re
import textwrap

from rl_lm.data.coding import DECLARATIONS, UnitTests, names_in, parsed, whole

_BLOCK = re.compile(r"```[ \t]*(\w*)[^\n`]*\n(.*?)(?:```|\Z)", re.DOTALL)


def program_in(text: str, tests: UnitTests) -> tuple[str, ...] | None:
  """Returns the pieces of Python to run in order, or None if the response has none.

  The solution is the last block that binds a name which the tests use, as later ones tend to be
  examples. The imports and definitions of earlier blocks go before it.
  """
  found = _BLOCK.findall(text)
  tagged = [code for kind, code in found if kind.lower().startswith("py")]
  blocks = tagged or [code for kind, code in found if not kind] or [text]
  modules = [(code, tree) for code in map(textwrap.dedent, blocks) if (tree := parsed(code))]
  wanted = set(tests.entries) or names_in(tests.setup, *tests.tests)
  for place, (code, tree) in reversed(list(enumerate(modules))):
    if wanted & _bound(tree):
      earlier = (n for _, t in modules[:place] for n in t.body if isinstance(n, DECLARATIONS))
      return whole(tests.stub), *map(ast.unparse, earlier), code
  if tests.stub and blocks[0].strip() and parsed(completed := tests.stub + blocks[0]):
    return (completed,)
  return (modules[-1][0],) if modules and modules[-1][1].body else None


def _bound(tree: ast.Module) -> set[str]:
  """Leaves out variables that merely hold a call's result, as in an example of use."""
  names: set[str] = set()
  for node in tree.body:
    match node:
      case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Assign([ast.Name(name)], ast.Lambda()):
        names.add(name)
  return names
