import collections
import hashlib
import itertools
import re

import pytest

from rl_lm.data.splits import SPLITS, split_of
from rl_lm.errors import UserError
from rl_lm.tasks import TASKS, generate

every_task = pytest.mark.parametrize("name", TASKS)


def prompts(*args, **kwargs):
  """A picture is part of its question."""
  return [f"{e.prompt}{e.fields.get('image', '')}" for e in generate(*args, **kwargs)]


@every_task
def test_levels_take_turns(name):
  examples = generate(name, "train", 7, levels=[4, 2, 3])
  assert [example.fields["level"] for example in examples] == [4, 2, 3, 4, 2, 3, 4]
  assert all(example.fields["answer"] == example.answer for example in examples)
  assert [example.id for example in examples] == [f"task:{name}/train:{n}" for n in range(1, 8)]


@pytest.mark.parametrize("unset", [None, ()])
@pytest.mark.parametrize(
  ("name", "levels"),
  [("arithmetic", {1, 2, 3, 4}), ("multiplication", {2, 3, 4, 5}), ("knights_knaves", {3, 4, 5})],
)
def test_default_levels(name, levels, unset):
  assert {e.fields["level"] for e in generate(name, "test", 12, levels=unset)} == levels


@every_task
def test_neither_the_count_nor_other_levels_change_a_level(name):
  assert generate(name, "test", 30)[:10] == generate(name, "test", 10)
  assert prompts(name, "test", 20, levels=[3, 4])[1::2] == prompts(name, "test", 10, levels=[4])


@pytest.mark.parametrize(
  ("name", "digest"),
  [
    ("arithmetic", "2d56625935c5"),
    ("multiplication", "e81f95ff6785"),
    ("knights_knaves", "7efa9de6b9e9"),
  ],
)
def test_every_process_and_version_draws_the_same_test_set(name, digest):
  # If this has to change, scores measured before the change no longer compare with later ones.
  text = "".join(prompts(name, "test", 30))
  assert hashlib.sha256(text.encode()).hexdigest().startswith(digest)


@every_task
def test_splits_share_no_prompt(name):
  lowest = TASKS[name].allowed_levels[0]  # The smallest levels are where they would collide.
  sets = [
    set(prompts(name, "train", 900, levels=[lowest, lowest + 1])),
    set(prompts(name, "validation", 150, levels=[lowest + 1, lowest])),
    set(prompts(name, "test", 300, levels=[lowest, lowest + 1, lowest + 2])),
  ]
  assert all(a.isdisjoint(b) for a, b in itertools.combinations(sets, 2))


@every_task
def test_the_extreme_levels_work_in_every_split(name):
  levels = [TASKS[name].allowed_levels[0], TASKS[name].allowed_levels[-1]]
  for split in SPLITS:
    assert [e.fields["level"] for e in generate(name, split, 2, levels=levels)] == levels


def test_the_hash_splits_70_10_20():
  counts = collections.Counter(split_of(str(n)) for n in range(20_000))
  assert [counts[split] / 20_000 for split in SPLITS] == pytest.approx([0.7, 0.1, 0.2], abs=0.01)


@pytest.mark.parametrize(
  ("name", "level", "size"), [("arithmetic", 1, 100), ("multiplication", 2, 720)]
)
def test_prompts_repeat_only_after_all_have_been_used(name, level, size):
  total = 0
  for split in SPLITS:
    drawn = prompts(name, split, size, levels=[level])
    distinct = len(set(drawn))
    assert len(set(drawn[:distinct])) == distinct
    total += distinct
  assert total == size


@pytest.mark.parametrize(
  ("arguments", "levels", "message"),
  [
    (("arithmetics", "train", 1), None, "'arithmetics' is unknown. Did you mean 'arithmetic'?"),
    (("arithmetic", "tests", 1), None, "no split 'tests'. Did you mean 'test'?"),
    (("arithmetic", "train", -1), None, "cannot make -1 examples. Set data.task.train_examples"),
    (("arithmetic", "train", 1), [0], "from 1 to 100, such as (1, 2, 3, 4), but got [0]"),
    (("arithmetic", "train", 1), [2.0], "whole numbers"),
    (("arithmetic", "train", 1), 3, "takes a list"),
    (("knights_knaves", "train", 1), [1], "data.task.levels: task:knights_knaves takes"),
  ],
)
def test_mistakes_are_explained(arguments, levels, message):
  with pytest.raises(UserError, match=re.escape(message)):
    generate(*arguments, levels=levels)
