import re

import pytest

from rl_lm.data.splits import SPLITS
from rl_lm.tasks import generate


def test_sums():
  for example in generate("arithmetic", "train", 400, levels=[1, 2, 5, 30]):
    a, b = re.fullmatch(r"What is (0|[1-9]\d*) \+ (0|[1-9]\d*)\?", example.prompt).groups()
    assert len(a) == len(b) == example.fields["level"]
    assert example.answer == str(int(a) + int(b))


def test_sums_of_three_keep_their_orders_in_one_split():
  terms = []
  for split in SPLITS:
    examples = generate("sum_of_three", split, 1000, levels=[1])
    assert all(e.answer == str(sum(map(int, e.prompt[:-1].split("+")))) for e in examples)
    terms += {tuple(sorted(example.prompt[:-1].split("+"))) for example in examples}
  assert len(terms) == len(set(terms)) == 220


def test_products():
  for example in generate("multiplication", "train", 400, levels=[1, 2, 5, 30]):
    a, b = re.fullmatch(r"(0|[1-9]\d*)\*([2-9])=", example.prompt).groups()
    assert len(a) == example.fields["level"]
    assert example.answer == str(int(a) * int(b))


@pytest.mark.parametrize("split", SPLITS)
def test_a_sum_and_its_mirror_image_share_a_split(split):
  examples = generate("arithmetic", split, 90 * 90, levels=[2])
  pairs = {tuple(re.findall(r"\d+", example.prompt)) for example in examples}
  assert pairs == {(b, a) for a, b in pairs}


def test_the_letter_of_a_choice_is_that_of_the_sum():
  examples = generate("sum_choices", "train", 200)
  for example in examples:
    question, *lines = example.prompt.splitlines()
    total = sum(map(int, question[:-1].split("+")))
    assert [line[0] for line in lines if int(line[3:]) == total] == [example.answer]
  assert {example.answer for example in examples} == set("ABCD")
