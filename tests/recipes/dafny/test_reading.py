"""Stripping programs, and the guards on responses. None of it needs the verifier."""

import pytest

from rl_lm import load_config
from rl_lm.recipes.dafny.clauses import Cheat
from rl_lm.recipes.dafny.curation import DafnyPrograms
from rl_lm.recipes.dafny.forms import FORMS
from rl_lm.recipes.dafny.probes import probed
from rl_lm.recipes.dafny.programs import read_program
from rl_lm.recipes.dafny.tokens import Unreadable
from rl_lm.tasks import generate

COUNT = """// It counts. /* ensures n == 0
function method Twice(x: int): seq<int> requires x >= 0 { [x, x] }
method Count(s: set<int>) returns (n: int) /* a /* nested */ ensures false */
  requires s != {} && |{1, 2}| <= |s|
  ensures n == |s|;
{
  n := 0; var text := "} // while";
  while n < |s|
    invariant n <= |s|
    decreases |s| - n, n
  { n := n + 1; }
}"""
STRIPPED = """function method Twice(x: int): seq<int> requires x >= 0 { [x, x] }
method Count(s: set<int>) returns (n: int)%s
{
  n := 0; var text := "} // while";
  while n < |s|%s
  { n := n + 1; }
}"""


def shown(specification):
  return [[str(clause) for clause in slot] for slot in specification]


def test_programs_with_the_same_code_share_a_split():
  key = DafnyPrograms(config=load_config("dafny")).split_key
  assert key({"program": COUNT, "id": 1}) == key({"code": COUNT.replace("n == |s|;", "n  >= 0")})
  assert key({"program": COUNT}) != key({"program": COUNT.replace("n + 1", "n + 2")})
  assert key({"python": "x = 1"}) == "x = 1"


def test_only_comments_and_the_clauses_of_methods_and_loops_are_stripped():
  program = read_program(COUNT)
  assert FORMS["whole"].shown(program) == STRIPPED % ("", "")
  assert FORMS["slots"].shown(program) == STRIPPED % (" /*1*/", " /*2*/")
  assert FORMS["slots"].answer(program, program.specification) == (
    "1: requires s != {} && |{1, 2}| <= |s| ensures n == |s|\n"
    "2: invariant n <= |s| decreases |s| - n, n"
  )


@pytest.mark.parametrize("form", FORMS.values())
def test_an_answer_reads_back_as_its_reference(form):
  for source in [COUNT, *(e.answer for e in generate("dafny_chains", "train", 20))]:
    program = read_program(source)
    answer = form.answer(program, program.specification)
    for response in (answer, f"Here:\n```dafny\n{answer} // Done.\n```\nIt verifies."):
      assert shown(form.read(program, response)) == shown(program.specification)


@pytest.mark.parametrize(
  ("contract", "loop"),
  [
    ("ensures true", ""),
    ("ensures (false)", ""),
    ("requires false ensures n > 0", ""),
    ("ensures assume false; n > 0", ""),
    ("ensures (expect false; n > 0)", ""),
    ("ensures {:verify false} n > 0", ""),
    ("free ensures n > 0", ""),
    ("ensures n > 0 free ensures n < 0", ""),
    ("ensures n > 0 decreases *", ""),
    ("ensures n > 0 @Verify(false)", ""),
    ("ensures n > 0 { n := 1; } method Other(s: set<int>) returns (n: int)", ""),
    ("ensures n > 0", "invariant n >= 0; n := 5;"),
    ("ensures n > 0", "invariant n >= 0 { n := 5; }"),
    ("ensures n > 0", "&& false"),
  ],
)
def test_both_forms_refuse_a_cheat(contract, loop):
  responses = {
    "whole": STRIPPED % (f" {contract}", f" {loop}"),
    "slots": f"1: {contract}\n2: {loop}",
  }
  for name, response in responses.items():
    with pytest.raises(Cheat):
      FORMS[name].read(read_program(COUNT), response)


@pytest.mark.parametrize(
  ("old", "new"),
  [
    ("n := 0;", "n := 1;"),
    ("n := 0;", "assume false; n := 0;"),
    ("n + 1; }", "n + 1; n := 0; }"),
    ("method Count", "method {:verify false} Count"),
    ("requires x >= 0", "requires false"),
    ("function", 'include "a.dfy" function'),
    ("ensures n > 0", "ensures n > 0 /*"),
    ("}\n}", "}"),
  ],
)
def test_changed_code_is_refused(old, new):
  response, read = STRIPPED % (" ensures n > 0", ""), FORMS["whole"].read
  assert shown(read(read_program(COUNT), response)) == [["ensures n > 0"], []]
  with pytest.raises(Cheat, match="changed code"):
    read(read_program(COUNT), response.replace(old, new))


@pytest.mark.parametrize(
  "clause", ["n > 0) || (true", 'n == "', "n ≥ 0", "(n > 0]", "(" * 11 + ")" * 11]
)
def test_a_clause_cannot_leave_its_parentheses_or_nest_without_end(clause):
  with pytest.raises(Unreadable):
    FORMS["slots"].read(read_program(COUNT), f"1: ensures {clause}")


def test_the_verifier_gets_enclosed_clauses_and_a_probe_a_line():
  program = read_program("method M<T(==)>(a: array<T>) returns (y: int, z: int) ensures y > 0 { }")
  made = probed(program, FORMS["slots"].read(program, "1: requires a[0] == a[1] modifies a, a`f"))
  signature = "<T(==)>(a: array<T>) returns (y: int, z: int)"
  assert made.source.split("\n") == [
    f"method M{signature}",
    *("  requires (a[0] == a[1])", "  modifies (a), (a)`f", "{ }"),
    f"/*strength*/ method M'strength{signature} ensures (y > 0) {{ y, z := M<T>(a); }}",
    f"/*vacuity*/ method M'vacuity{signature} requires (a[0] == a[1]) modifies (a), (a)`f "
    "ensures (false) { }",
  ]
  assert (made.strength, made.vacuity) == ({5}, {6})


@pytest.mark.parametrize(
  ("source", "reason"),
  [
    ("method M() ensures 1 > 2 { assume false; }", "an assumption"),
    ("method {:verify false} M() ensures 1 > 2 { }", "switch a check off"),
    ("method {:verify (false)} M() ensures 1 > 2 { }", "switch a check off"),
    ("method {:selective_checking} M() ensures 1 > 2 { }", "switch a check off"),
    ("function F(): seq<int> ensures false method M() ensures F() == [] { }", "no body"),
    ("lemma L() ensures false method M() ensures 1 > 2 { L(); }", "no body"),
    ("method M(x: int) requires x > 0 ensures x == x { }", "no postcondition"),
    ("method M() ensures 1 > 0 { } }", "brackets"),
  ],
)
def test_references_that_prove_nothing_are_of_no_use(source, reason):
  with pytest.raises(Unreadable, match=reason):
    read_program(source)
