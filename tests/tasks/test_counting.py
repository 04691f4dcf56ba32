import re

from rl_lm.data.splits import SPLITS
from rl_lm.tasks import generate


def test_the_answer_counts_the_first_letter():
  for example in generate("counting", "train", 200):
    assert re.fullmatch(f"[a-d]{{{example.fields['level']}}}=", example.prompt)
    assert example.answer == str(len(re.findall("a", example.prompt)))


def test_every_word_is_in_one_split():
  words = [{e.prompt for e in generate("counting", split, 64, levels=[3])} for split in SPLITS]
  assert sum(map(len, words)) == len(set.union(*words)) == 4**3
