"""reasoning-gym's generators as tasks, and the reward that asks their verifiers."""

import dataclasses
import importlib.machinery
import importlib.util
import re

import pytest

import rl_lm
from rl_lm import sandbox, tasks
from rl_lm.commands import datasets, resolve
from rl_lm.config import changed
from rl_lm.errors import UserError
from rl_lm.types import Outcome
from tests.helpers import needs_extra
from tests.rewards.episodes import episode, totals
from tests.test_sandbox import needs_sandbox

SUMS = "gym.chain_sum(max_terms=2, max_digits=1)"


@pytest.fixture(autouse=True)
def installed():
  needs_extra("reasoning_gym")


def configured(**keys):
  return changed(rl_lm.load_config("reasoning_gym"), {"data.task.eval_examples": 2, **keys})


def grade(example, *texts, **options):
  reward = resolve.reward_of(configured(reasoning_gym=options))
  return reward([dataclasses.replace(episode(text), example=example) for text in texts])


def first(name):
  return tasks.generate(f"gym.{name}", "train", 1)[0]


def test_splits_share_no_question_and_a_small_one_repeats():
  train, test = (tasks.generate(SUMS, split, 100) for split in ("train", "test"))
  asked, tested = ({example.prompt for example in found} for found in (train, test))
  assert len(asked) == 100 and 20 < len(tested) < 60 and not asked & tested  # There are 200 in all.
  assert tasks.generate(SUMS, "train", 3) == train[:3]
  for example in train:
    a, sign, b = re.search(r"(\d) ([-+]) (\d) =", example.prompt).groups()
    assert int(example.answer) == int(a) + int(sign + b)


def test_generators_and_levels_take_turns():
  examples = tasks.generate("gym.chain_sum+gym.leg_counting", "train", 4, levels=(1, 3))
  found = [(example.fields["generator"], example.fields["level"]) for example in examples]
  assert found == [("chain_sum", 1), ("chain_sum", 3), ("leg_counting", 1), ("leg_counting", 3)]
  assert len({example.id for example in examples}) == len({e.prompt for e in examples}) == 4
  assert len(examples[2].prompt) < len(examples[3].prompt)


def test_options_may_hold_commas_and_slashes_among_named_sets():
  sources = f"a=task:gym.basic_arithmetic(operators=['/'], max_terms=2)/train, b=task:{SUMS}"
  sets = datasets.read_sets(configured(), sources, "test", None)
  assert [found[0].id.partition(":")[2].split(":")[0] for found in sets.values()] == [
    "gym.basic_arithmetic/train",
    "gym.chain_sum/test",
  ]
  assert all("/" in example.prompt for example in sets["a"])


@pytest.mark.parametrize(
  ("name", "levels", "message"),
  [
    ("gym.chain_sun", (), "Did you mean 'chain_sum'"),
    ("gym.chain_sum(terms=2)", (), "no option 'terms'. Choose from: .*max_terms"),
    ("gym.chain_sum(max_terms=1)", (), "max_terms must be"),
    ("gym.chain_sum(max_terms=exit())", (), "Cannot read"),
    ("gym.chain_sum", (99,), "its levels are 1 to"),
    ("gym.acre", (1,), "has no levels"),
  ],
)
def test_a_bad_source_is_refused(name, levels, message):
  with pytest.raises(UserError, match=message):
    tasks.generate(name, "train", 1, levels=levels)


@pytest.mark.parametrize("namesake", ["other.py", "reasoning_gym.py", "reasoning_gym/log"])
def test_a_missing_extra_says_what_to_install(monkeypatch, tmp_path, namesake):
  (tmp_path / namesake).parent.mkdir(exist_ok=True)
  (tmp_path / namesake).touch()
  found = importlib.machinery.PathFinder.find_spec("reasoning_gym", [str(tmp_path)])
  monkeypatch.setattr(importlib.util, "find_spec", lambda name: found)
  with pytest.raises(UserError, match=r"pip install '\.\[reasoning_gym\]'"):
    first("chain_sum")


def test_data_and_reward_must_suit_each_other(caplog):
  with pytest.raises(UserError, match="grades only task:gym"):
    resolve.reward_of(configured()).check_gold(tasks.generate("arithmetic", "train", 1))
  maths = resolve.reward_of(configured(), "math")
  with pytest.raises(UserError, match="no answer to learn or to compare"):
    datasets.read_source(configured(), "task:gym.graph_color", "test", maths)
  datasets.read_source(configured(), f"task:{SUMS}", "test", maths)
  assert "its own verifier" in caplog.text


def test_only_full_marks_are_correct():
  example = first("spell_backward(min_word_len=4, max_word_len=4)")
  texts = f"So <answer>{example.answer}</answer>", example.answer[:3] + "#", "I don't know", ""
  assert [score.outcome for score in grade(example, *texts)] == [
    *(Outcome.CORRECT, Outcome.WRONG, Outcome.ABSTAIN, Outcome.MALFORMED)
  ]
  assert totals(grade(example, *texts)) == [1, 0, 0, 0]
  assert totals(grade(example, *texts, values="ternary")) == [1, -1, 0, -1.5]
  assert totals(grade(example, *texts, values="partial")) == [1, 0.75, 0, 0]


@pytest.mark.parametrize("name", ["game_of_life_halting", "prime_factorization"])
def test_verifiers_that_accept_or_fail_on_nonsense_give_it_nothing(name):
  example = first(name)
  assert totals(grade(example, example.answer, "perhaps")) == [1, 0]


@pytest.mark.parametrize(
  ("name", "cheat"),
  [
    ("puzzle24", "6*4*1*1"),
    ("spell_backward(min_word_len=9, max_word_len=9)", "{} or not"),
    ("coin_flip", "0"),
    ("complex_arithmetic", "nan"),
  ],
)
def test_known_flaws_in_verifiers_earn_nothing(name, cheat):
  example = first(name)
  assert totals(grade(example, example.answer, cheat.format(example.answer))) == [1, 0]


@needs_sandbox
def test_an_evaluated_answer_can_harm_neither_files_nor_later_grades(tmp_path):
  example, trap = first("spiral_matrix"), tmp_path / "made"
  as_list = f"[{example.answer.replace(' ', ', ')}]"
  texts = [
    as_list,
    f"open({str(trap)!r}, 'w').close() or {as_list}",
    "setattr(type(self), 'score_answer', lambda *_: 1.0)",
    "wrong",
    "9 ** 9 ** 9 ** 9",
    "print('{\"value\": 1.0}', flush=True) or exit()",
    example.answer,
  ]
  marks = totals(grade(example, *texts, values="partial", seconds=0.3))
  assert marks == [0.1, 0, 0, 0, 0, 0, 1]  # The first shows that the verifier does evaluate.
  assert not trap.exists()


def test_without_a_sandbox_only_verifiers_that_evaluate_are_refused(monkeypatch):
  monkeypatch.setattr(sandbox, "fault", lambda: "bubblewrap is not installed")
  monkeypatch.delenv(sandbox.OPT_OUT, raising=False)
  reward = resolve.reward_of(configured())
  reward.check_gold([first("basic_arithmetic")])
  with pytest.raises(UserError, match=r"gym\.countdown runs model-written"):
    reward.check_gold([first("basic_arithmetic"), first("countdown")])
  with pytest.raises(UserError, match=r"The generator of gym\.codeio"):
    first("codeio")
