"""The hesitation configs on rows laid out as the published files are. Nothing is trained here."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rl_lm.checkpoints.guards import check_inputs_are_safe
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.commands import datasets, resolve
from rl_lm.commands.evaluators import evaluator_of
from rl_lm.config import check_config, load_config
from rl_lm.errors import UserError
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.types import Example
from tests.commands.conftest import write_rows
from tests.helpers import tiny_card
from tests.rewards.episodes import group, totals


@pytest.fixture(params=["", ":paper"])
def grade(request, tmp_path):
  """Reads the rows, and returns their examples with the rewards of answers to the first."""

  def read_and_grade(name, tables, *answers):
    config = load_config(name + request.param)
    config.reward.error_penalty = 2
    check_config(config)
    for number, rows in enumerate(tables):
      pq.write_table(pa.Table.from_pylist(rows), tmp_path / f"{number}.parquet")
    reward = resolve.reward_of(config)
    examples = datasets.read_source(config, f"{tmp_path}/*.parquet", "train", reward)
    form = "<think>So.</think><answer>{}</answer>" if request.param else "{}"
    texts = map(form.format, (*answers, "I don't know"))
    return examples, totals(reward(group(*texts, answer=examples[0].answer)))

  return read_and_grade


def test_knights(grade):
  row = {
    "quiz": "Who is who?",
    "prompt": [{"role": "user", "content": "<|im_start|>system"}],
    "solution": [True, False],
    "solution_text": "Zoey is a knight, and Ethan is a knave.",
  }
  answers = (f"Zoey is a knight. Ethan is {x}" for x in ("a knave", "a knight", "here"))
  (example,), rewards = grade("hesitation_knights", [[row]], *answers)
  assert example.prompt.startswith("Who is who? Write") and rewards == [1, -2, -3, 0]


def test_math_reads_both_layouts_alike(grade):
  system = {"role": "system", "content": "Box it."}
  train = [
    {
      "prompt": [system, {"role": "user", "content": f"Train {level}"}],
      "level": f"Level {level}",
      "reward_model": {"ground_truth": gold},
    }
    for level, gold in zip("534?5", ["7", "7", "7", "7", r"\frac{1"], strict=True)
  ]
  test = [{"problem": f"Test {level}", "level": level, "answer": "1"} for level in (3, 4, 5)]
  examples, rewards = grade("hesitation_math", [train, test], r"\boxed{7}", "8")
  assert [example.prompt for example in examples] == ["Train 5", "Train 4", "Test 4", "Test 5"]
  assert rewards == [1, -2, 0]


def test_medical(grade):
  row = {"question": "Why?", "options": {"A": "Flu", "B": "Gout"}, "answer_idx": "B"}
  rows = [
    {**row, "context": ["He limps.", "His toe is red."], "answer": "Gout"},
    {**row, "context": [], "answer": "Gout "},
    {**row, "context": ["The keys disagree."], "answer": "Flu"},
  ]
  examples, rewards = grade("hesitation_medical", [rows], "B", "A. Flu", "A or B")
  asked = "Why?\nA. Flu\nB. Gout\nAnswer with one letter."
  assert [e.prompt for e in examples] == [f"He limps.\nHis toe is red.\n{asked}", f"\n{asked}"]
  assert rewards == [1, -2, -3, 0]


@pytest.mark.parametrize(("name", "kept"), [("ternary", 1), ([("math", 0.5)], 1), ("own", 2)])
def test_the_reward_in_use_decides_which_answers_are_unreadable(name, kept, tmp_path):
  config = load_config("grpo")
  path = write_rows(tmp_path / "d.jsonl", [{"prompt": "Q", "answer": a} for a in ("1", "null")])
  if name == "own":
    name, config.reward.checker = "binary", "exact"
  assert len(datasets.read_source(config, path, "train", resolve.reward_of(config, name))) == kept


def test_only_the_control_states_the_penalty():
  config = load_config("hesitation")
  config.reward.error_penalty = 2.5
  example, tokenizer = Example("a:1", "1+1?", "2"), tiny_card().tokenizer

  def asked():
    encode = PromptEncoder(tokenizer, instruction="Be brief.")
    evaluator = evaluator_of(config, {"test": [example]}, encode, None, None)
    return {n: tokenizer.decode(c.encode(example), False) for n, (_, c) in evaluator.sets.items()}

  assert asked() == {"test": "1+1?\n\nBe brief."}
  config.eval.state_penalty = True
  stated = 'A right answer scores 1, a wrong answer scores -2.5, and "I don\'t know" scores 0.'
  assert asked() == {"test_penalty_stated": f"1+1?\n\n{stated} Be brief."}


def test_a_split_of_a_file_that_the_run_would_overwrite_is_refused(tmp_path):
  config = load_config("hesitation")
  config.data.eval = f"own={write_rows(tmp_path / 'samples.jsonl', [])}@test,other=b.jsonl"
  with pytest.raises(UserError, match="would overwrite"):
    check_inputs_are_safe(Workdir(tmp_path), config)
