from rl_lm.evaluation import plots
from rl_lm.evaluation.frontier import Frontier, Member


def member(*seeds):
  return Member(
    [
      {
        "correct": c,
        "wrong": w,
        "abstain": 1 - c - w,
        "malformed": 0.0,
        "conditional_accuracy": c / (c + w) if c + w else None,
      }
      for c, w in seeds
    ]
  )


def cells(table, label):
  rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
  return [row[1:] for row in rows if row and row[0] == label]


def test_the_papers_table():
  rates = {0: (0.837, 0.16), 1: (0.804, 0.0386), 5: (0.659, 0.0056), 20: (0, 0)}
  found = Frontier(
    {penalty: member(pair) for penalty, pair in rates.items()},
    dict.fromkeys(rates, member((0.3, 0.5))),
  )
  assert [found.best(penalty) for penalty in (0, 1, 4.38, 4.4, 200)] == [[0], [1], [1], [5], [20]]
  table = found.tables()
  assert cells(table, "1")[0] == ["0.804", "0.765 (best)", "0.611", "0.032"]
  assert cells(table, "5")[0] == ["0.659", "0.653", "0.631 (best)", "0.547 (best)"]
  assert cells(table, "20")[1] == ["0.000", "0.000", "1.000", "0.000", "-"]
  assert cells(table, "before RL")[0] == ["0.300", "-0.200", "-2.200", "-9.700"]


def test_the_spread_is_that_of_each_seeds_score():
  assert str(member((0.5, 0.1), (0.7, 0.2)).score(2)) == "0.300 ± 0.000"
  assert str(member((0.5, 0.1), (0.7, 0.2)).score(0)) == "0.600 ± 0.141"


def test_starts_that_differ_get_a_row_each():
  members = {0: member((0.5, 0.5)), 5: member((0.4, 0.4))}
  assert cells(Frontier(members, members).tables(), "5, before RL")[0] == ["0.400", "-1.600"]


def test_each_level_has_its_abstention_and_its_right_answers():
  (summary,) = member((0.5, 0.1)).summaries
  levels = {"easy": {"abstain": 0.1, "correct": 0.8}, "hard": {"abstain": 0.7, "correct": 0.2}}
  members = {1: Member([{**summary, "by_level": levels}])}
  found = Frontier(members, members)
  assert cells(found.tables(), "1")[2:] == [["0.100", "0.700"], ["0.800", "0.200"]]
  _, panels = plots.figure(2, 2)
  found.draw(panels, "test")
  assert [list(panel.lines[0].get_ydata()) for panel in panels[2:]] == [[0.1, 0.7], [0.8, 0.2]]
