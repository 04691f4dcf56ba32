from rl_lm.data.splits import SPLITS
from rl_lm.tasks import generate


def test_grades_fall_with_every_second_step_of_distance():
  found = {e.prompt: e for split in SPLITS for e in generate("relevance", split, 8000)}
  assert len(found) == 10**4
  for prompt, grades in {"C4 f5": (3, 4, 3), "A0 b9": (4, 1, 1), "J2 e7": (2, 2, 2)}.items():
    fields = found[prompt].fields
    assert (fields["category"], fields["attribute"], int(fields["answer"])) == grades
