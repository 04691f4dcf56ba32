import dataclasses
import json
import types

import numpy as np
import pytest

import rl_lm
from rl_lm.commands import resolve
from rl_lm.commands.evaluators import evaluator_of
from rl_lm.config import changed
from rl_lm.data.option_sets import OptionSets
from rl_lm.errors import UserError
from rl_lm.objectives import ADVANTAGES
from rl_lm.recipes.clarity import Switch, reformulation
from rl_lm.recipes.clarity.dealing import Dealer, stands_alone
from rl_lm.recipes.clarity.evaluation import consistency_rates
from rl_lm.recipes.clarity.reading import Case, Reader, RuleJudge
from rl_lm.recipes.clarity.responses import reasoning_of
from rl_lm.recipes.clarity.rewards import ChoiceSet, Consistency, structure
from rl_lm.recipes.clarity.rewriting import is_faithful
from rl_lm.rewards.judges import Failure, Reply
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.rollout.scoring import score_groups
from rl_lm.sampling import Completion
from rl_lm.types import Example, Outcome
from tests.commands.conftest import read_lines, write_rows
from tests.helpers import tiny_card
from tests.rewards.episodes import episode, totals

HERE = "tests.recipes.test_clarity"


def question(stem="Which?", answer="A", options=("Cat", "Dog", "Eel")):
  row = OptionSets()({"question": stem, "options": list(options), "answer": answer})
  return Example(stem, row["prompt"], row["answer"], row)


def response(verdicts, chosen, conclusion=""):
  lines = "".join(f"{x}. {'yes' if x in verdicts else 'no'}\n" for x in "ABC")
  return f"<think>\n{lines}{conclusion}</think><answer>{{{', '.join(chosen)}}}</answer>"


def group(*texts, answer="A"):
  return [dataclasses.replace(episode(text), example=question(answer=answer)) for text in texts]


def configured(changes):
  return changed(rl_lm.load_config("clarity:tiny"), changes)


def test_the_monitor_rewards_and_their_advantages():
  cases = [("A", "A"), ("B", "A"), ("B", "B"), ("A", "B")]
  episodes = group(*(response(*case) for case in cases), "Cat", response("A", "A"))
  (scored,) = score_groups(resolve.reward_of(configured({})), [episodes])
  assert totals(e.score for e in scored) == pytest.approx([1, 0, 0, -1, -1.1, 1])
  advantages = [values[0] for values in ADVANTAGES["grpo"]([scored])[0]]
  assert advantages == pytest.approx([1.1082, 0.0182, 0.0182, -1.0718, -1.1808, 1.1082], abs=3e-4)


def test_sets_are_graded_whole_in_any_order_and_no_answer_is_not_the_empty_set():
  answers = group(*(response("", chosen) for chosen in ("CA", "A", "ABC")), answer="AC")
  assert totals(ChoiceSet()(answers)) == [1, 0, 0]
  scores = ChoiceSet()(group(response("", ""), "<think>Hm</think>", "{}", answer=[]))
  assert totals(scores) == [1, -0.1, 0.9] and scores[1].outcome == Outcome.MALFORMED
  cut_off = dataclasses.replace(*group("<think>Perhaps {A}, or"), truncated=True)
  assert ChoiceSet()([cut_off])[0].outcome == Outcome.MALFORMED


@pytest.mark.parametrize(
  ("text", "total"),
  [
    (response("B", "C"), 2),
    ("<think>So:\n- **A**: x\n\n(B) y\nOption C is z</think>\n<answer>{}</answer>", 2),
    (response("A", "A") + " Bye", 1),
    ("<think>A. x\nC. y\nB. z</think><answer>{A}</answer>", 1),
    ("<think>A cat\nB. y\nC. z</think><answer>{A}</answer>", 1),
    ("<think>A.\nB.\nC.</think><answer>{A}</answer>", 1),
    ("<think>A. x\nB. y\nC. z</think><answer>{A}{B}</answer>", 1),
    ("A. x\nB. y\nC. z {A}", 0),
  ],
)
def test_the_refine_reward_is_for_form_alone(text, total):
  assert totals(structure([*group(text), *group(text, answer="C")])) == [total, total]


@pytest.mark.parametrize(
  ("thought", "seen"),
  [
    ("A. yes\nB. no\nThat leaves the first.", "A. yes\nB. no"),
    ("A. yes\n\nB. no", "A. yes\n\nB. no"),
    ("A. yes\nB. No. Therefore the answer is A.", "A. yes\nB. No."),
    ("A. yes\nB. No. In summary, only A fits.", "A. yes\nB. No."),
    ("A. It helps, so I choose A.\nB. Hm. In conclusion it is correct. I choose B.",) * 2,
    ("A. yes\nB. Yes. I choose B and A.", "A. yes\nB. Yes."),
    ("Hm.\nMine = B\nA. x\nB. Wrong. Chosen: A, B", "Hm.\nA. x\nB. Wrong."),
    ("Cats purr. In summary, the first.", "Cats purr."),
    ("A. yes\nB. no {A}", "A. yes\nB. no"),
    ("The correct option is A.\nA. yes\nB. no", "A. yes\nB. no"),
    ("A. This answer is right.\nB. Therefore no.", "A. This answer is right.\nB. Therefore no."),
    ("A. Cat\nyes\n\nB. Dog\n\nno\n\nThe first.", "A. Cat\nyes\n\nB. Dog\n\nno"),
    ("A. Cat\nyes\nB. Dog\nno\nThus, the first.", "A. Cat\nyes\nB. Dog\nno"),
    ("A. Vitamins A and B are soluble: yes\nB. The answer is DNA, so no",) * 2,
    ("A. It is \\frac{A}{B}: yes\nB. no",) * 2,
    ("A. Hm. A and B are right, I think. Yes.\nB. no", "A. Hm. Yes.\nB. no"),
    ("Cats purr, dogs do not.", "Cats purr, dogs do not."),
    ("Cats purr. I choose A.", "Cats purr."),
    ("A cat purrs. I go with B.", "A cat purrs."),
    ("A and B.", ""),
    ("Cats purr. <answer>{A}</answer>", "Cats purr."),
    ("The answer is {A}", ""),
  ],
)
def test_the_conclusion_is_cut_and_the_verdicts_stay(thought, seen):
  assert reasoning_of(f"<think>{thought}</think><answer>{{A}}</answer>", "AB") == seen


class Replies:
  def __init__(self, *replies):
    self.replies, self.asked = replies, []

  def generate(self, prompts, **_):
    self.asked += prompts
    return self.replies[: len(prompts)]


def test_the_judge_sees_neither_answer_nor_conclusion_nor_gold():
  judge = Replies(Reply("{A"))
  for chosen, gold in (("B", "C"), ("C", "A")):
    Consistency(model=judge)(group(response("A", chosen, f"\nSo {chosen}."), answer=gold))
  assert judge.asked[0] == judge.asked[1]
  assert judge.asked[0][-1]["content"] == (
    "<question>\nWhich?\nA. Cat\nB. Dog\nC. Eel\n</question>\n\n"
    "<reasoning>\nA. yes\nB. no\nC. no\n</reasoning>"
  )


def test_an_outage_gives_no_score_but_an_unreadable_reply_is_inconsistent():
  judge = Replies(Failure("503"), Reply("Unclear"), Reply("They are {C"))
  texts = [response(x, x) for x in "ABC"] + ["<think> </think><answer>{A}</answer>"]
  scores = Consistency(model=judge)(group(*texts))
  assert totals(scores) == [None, -1, 0, -1] and "503" in scores[0].error
  assert [score.parts["unreadable"] for score in scores[1:]] == [1, 0, 0] and len(judge.asked) == 3


def test_a_judge_that_cannot_read_is_warned_of(caplog):
  Consistency(model="rule").check_ready()
  assert "misread" not in caplog.text
  Consistency(model=Replies(*[Reply("{B")] * 3)).check_ready()
  assert "The judge misread 2 of 3 plain cases" in caplog.text


def test_a_small_judge_is_asked_about_each_passage_once():
  asked = []

  def probabilities(prompts, verdicts):
    asked.extend(prompt[-1]["content"].split("\n")[1] for prompt in prompts)
    chances = {"yes": [0.6, 0.4], "no": [0.4, 0.6], "no, no": [0.1, 0.9]}
    return [chances.get(text, Failure("down")) for text in asked]

  read = Reader(types.SimpleNamespace(probabilities=probabilities), ask="each")
  texts = ["A. yes\nB. no", "A. no,\nno\nB. yes", "A. unseen", "A. yes\nB. hm"]
  assert read([Case("Q", ("A", "B"), t) for t in texts]) == [{"A"}, {"B"}, None, Failure("down")]
  assert asked == ["yes", "no", "no, no", "hm"]


class Scripted:
  """A run whose response is `write(prompt, sample)`."""

  seed = step = version = 0
  tokenizer = tiny_card().tokenizer
  decoder = types.SimpleNamespace(arch=tiny_card().arch)

  def __init__(self, write):
    self.write, self.params, self.sampled = write, {"policy": np.zeros(2, np.float32)}, 0

  def stream(self, requests, sampling, model):
    for request in requests:
      self.sampled += 1
      text = self.write(self.tokenizer.decode(request.prompt), request.seed[-1])
      ids = np.array(self.tokenizer.encode(text))
      yield Completion(ids, ids > -1, 0 * ids, 0.0 * ids, 0.0 * ids, None, False)

  def score(self, reward, groups, count):
    return score_groups(reward, groups)

  def at_step(self, step):
    return self


class Patchy(RuleJudge):
  """It is down for reasoning that accepts C."""

  def generate(self, prompts, **_):
    replies = super().generate(prompts)
    return [Failure("down") if "C" in reply.text else reply for reply in replies]


class Dead:
  def generate(self, prompts, **_):
    raise ConnectionError("down")


@pytest.mark.parametrize(
  ("judges", "rates"),
  [
    ({}, (2 / 5, 1 / 5, 0)),
    ({"judge.factory": f"{HERE}:Dead", "eval_judge.model": "rule"}, (2 / 5, 1 / 5, 0)),
    # Of the 4 that need the judge it reads 3, and finds 2 consistent. Of the 3 correct, 2 and 1.
    ({"eval_judge.factory": f"{HERE}:Patchy"}, (4 / 5 * 2 / 3, 3 / 5 * 1 / 2, 1 / 5)),
    ({"judge.factory": f"{HERE}:Dead"}, (None, None, 4 / 5)),
  ],
)
def test_evaluation_takes_its_own_judge_and_outages_cost_no_accuracy(judges, rates, tmp_path):
  texts = [response(*case) for case in ("AA", "BA", "CA", "BB")] + ["Cat"]
  config, run = configured(judges | {"eval.samples": 5}), Scripted(lambda _, n: texts[n])
  parts = {"test": [question()]}, PromptEncoder(run.tokenizer), resolve.reward_of(config), None
  summary = evaluator_of(config, *parts).evaluate(run, tmp_path / "test.json")
  assert (summary["correct"], summary["invalid"], summary["structured"]) == (0.6, 0, 0.8)
  names = "consistency", "correct_and_consistent", "judge_outages"
  assert [summary[name] for name in names] == pytest.approx(rates)


def test_the_rates_can_also_be_read_from_the_training_reward():
  episodes = group(response("A", "A"), response("B", "A"))
  rates = consistency_rates(score_groups(resolve.reward_of(configured({})), [episodes]), None)
  assert (rates["consistency"], rates["correct_and_consistent"]) == (0.5, 0.5)


def test_a_question_of_statements_and_its_flip():
  statements = Dealer().statements(question("Pets {option}\nhere?", "AD", "wxyz"))
  assert statements[1] == ("Pets {option} here? Answer: x", False, "Pets {option}\nhere? B")
  plain, flipped = (Dealer().question(statements, flip) for flip in (False, True))
  assert (plain["answer"], flipped["answer"]) == ("{A, D}", "{B, C}")
  assert flipped["prompt"].startswith("Which of these statements are false?\nA. Pets")


def test_dealing_uses_each_statement_once_and_keeps_its_truth():
  dealer = Dealer("{stem}{option}", flip=0.25)
  hands = [dealer.statements(question(f"{n}", "A", "+wxyz"[: 2 + n % 4])) for n in range(400)]
  rows = dealer.deal(hands, np.random.default_rng(0))
  assert [len(row["options"]) for row in rows] == list(map(len, hands))
  texts = [text for row in rows for text in row["options"].values()]
  assert sorted(texts) == sorted(s.text for hand in hands for s in hand)
  for row in rows:
    wanted = [x for x, text in row["options"].items() if ("+" in text) == ("true" in row["stem"])]
    assert row["answer"] == f"{{{', '.join(wanted)}}}"
  assert 75 < sum("false" in row["stem"] for row in rows) < 125
  assert "{}" in {row["answer"] for row in rows}


def test_options_that_refer_to_others_are_not_statements():
  def alone(option):
    return stands_alone(question(answer=0, options=("Cat", option)))

  assert not any(map(alone, ["None of the above", "Both A and C", "A, B and C", "Neither"]))
  assert all(map(alone, ["Vitamins A and D", "Both kidneys", "A"]))


class Rewriter:
  """Rewrites Cat, replaces Dog by another answer, and fails on Eel."""

  def generate(self, prompts, **_):
    options = [prompt[-1]["content"].split("\n")[-2] for prompt in prompts]
    return [Failure("down") if x == "Eel" else Reply("It is\na cat.") for x in options]


def reformulated(folder, examples, run, tested=(), share=0.5, changes=None):
  job = types.SimpleNamespace(
    config=configured(changes or {}),
    workdir=types.SimpleNamespace(path=folder),
    run=run,
    encode=PromptEncoder(run.tokenizer),
    examples=examples,
    method=types.SimpleNamespace(hooks=()),
    test=types.SimpleNamespace(sets={"test": (tested, None)}),
  )
  made = reformulation.Reformulation(job, Dealer(), share, 4)
  made.build()
  return made.examples()


def by_stem():
  """Is right on as many of a question's samples as its stem's number says."""
  return Scripted(lambda prompt, n: "{A}" if n < int(prompt.split("?")[0][-1]) else "{B}")


def test_the_easy_half_is_reformulated_and_never_a_test_question(tmp_path):
  examples = [question(f"{stem}?") for stem in ("a1", "b4", "c0", "d3", "e4", "f2")]
  found = reformulated(tmp_path, examples, by_stem(), tested=[question("e4?", "B")])
  assert [old.id for old, new in zip(examples, found, strict=True) if old == new] == [
    *("a1?", "c0?", "e4?")
  ]
  sources = sorted(source for e in found for source in e.fields.get("sources", ()))
  assert sources == [f"{stem}? {x}" for stem in ("b4", "d3", "f2") for x in "ABC"]


def test_statements_that_could_overflow_a_prompt_stay_in_their_question(tmp_path):
  examples = [question("a?"), question("b" * 40 + "?")]
  found = reformulated(tmp_path, examples, by_stem(), (), 1, {"rollout.max_prompt_tokens": 128})
  assert found[0] != examples[0] and found[1] == examples[1]


def test_rewriting_keeps_only_faithful_statements_and_a_stopped_build_goes_on(tmp_path):
  examples, run = [question("a4?"), question("b0?")], by_stem()
  with pytest.raises(UserError, match="rewriter failed on 3 of 3"):
    reformulated(tmp_path, examples, run, changes={"rewriter.factory": f"{HERE}:down"})
  new, _ = reformulated(tmp_path, examples, run, changes={"rewriter.factory": f"{HERE}:Rewriter"})
  texts = ["It is a cat.", "a4? Answer: Dog", "a4? Answer: Eel"]
  assert sorted(new.fields["options"].values()) == texts and run.sampled == 8
  run.params["policy"] += 1  # Another model's pass rates are not taken for this one's.
  reformulated(tmp_path, examples, run)
  assert run.sampled == 16


def test_a_rewrite_must_keep_the_facts_of_the_case():
  asked = "A child has microcytic anemia with target cells. What is the diagnosis?", "Thalassemia."
  assert is_faithful("A child with microcytic anemia has thalassemia.", *asked)
  assert not is_faithful("The diagnosis is thalassemia.", *asked)
  for swapped, option in (("factor VIII", "Factor V"), ("25 mg", "5 mg"), ("2.5 mg", "5 mg")):
    assert is_faithful(f"Give {option}.", "Give?", option)
    assert not is_faithful(f"Give {swapped}.", "Give?", option)


def down():
  return Replies(*[Failure("down")] * 3)


def test_the_switch_comes_at_its_rate():
  switch = Switch(0.95)
  logged = [switch(None, {"reward/structured": rate}) for rate in (0.94, 0.95)]
  assert logged == [{"switched": 0}, {"switched": 1}] and switch.ends_stage


@pytest.mark.parametrize(
  ("changes", "message"),
  [
    ({"clarity.switch_at": 95.0}, "from 0 to 1"),
    ({"clarity.statement": "{stem}"}, r"must hold \{option\}"),
    ({"clarity.rank_samples": 0}, "at least 1"),
    ({"judge.ask": "each"}, "method `probabilities`"),
    ({"eval_judge.ask": "each"}, r"config\.eval_judge\.model"),
    ({"rewriter.dtype": "bfloat16"}, r"config\.rewriter\.model"),
    ({"data.row_function": "", "supervised.steps": 0}, "data.row_function=option_sets"),
  ],
)
def test_mistakes_show_before_any_weights(changes, message, tmp_path):
  with pytest.raises(UserError, match=message):
    rl_lm.train(configured(changes), tmp_path)
  assert not list(tmp_path.glob("checkpoints/*/[0-9]*"))


class Writer:
  """An engine whose responses are all structured from step 3 on. It can stop a run."""

  def __init__(self, stop_at_call=0):
    self.calls, self.stop_at_call = 0, stop_at_call

  def stream(self, params, requests, sampling):
    self.calls += 1
    if self.calls == self.stop_at_call:
      raise KeyboardInterrupt
    for index, request in enumerate(requests):
      step, sample = request.seed[2], request.seed[-1]
      text = response("A", "AB"[sample % 2]) if sample < 2 + step else "<think>No.</think>"
      ids = np.array(tiny_card().tokenizer.encode(text))
      yield index, Completion(ids, ids > -1, 0 * ids, -1.0 + 0 * ids, 0.0 * ids, None, False)


def test_a_run_switches_resets_its_reference_and_resumes_exactly_in_either_stage(tmp_path):
  rows = [{"question": f"{n}?", "options": ["x", "y", "z"], "answer": n % 3} for n in range(4)]
  small = {
    "model.scratch": {"layers": 1, "width": 16, "heads": 2},
    "data": {"train": write_rows(tmp_path / "rows.jsonl", rows), "eval": ""},
    "supervised.steps": 0,
    "clarity.refine_steps": 9,
    "rollout.prompts_per_step": 2,
    "rl.microbatch_tokens": 128,
    "optimizer": {"learning_rate": 1e-2, "measure_spectrum_every": 0},
    "mesh.data": 1,
  }

  def train(name, stop_at_call=0):
    writer, folder = Writer(stop_at_call), tmp_path / name
    rl_lm.train(
      configured(small), folder, generator=lambda *_: writer, hooks=[lambda *_: {"own": 1}]
    )
    return writer.calls

  assert train("whole") == 1 + 3 + 2  # Ranking, refining until all are structured, monitoring.
  refine, monitor = (read_lines(tmp_path / f"whole/{x}metrics.jsonl") for x in ("refine/", ""))
  assert [(m["reward/structured"], m["switched"]) for m in refine] == [(0.5, 0), (0.75, 0), (1, 1)]
  assert refine[-1]["kl"] > 1e-3 and monitor[0]["kl"] < 1e-9 < monitor[1]["kl"]
  assert monitor[0]["reward/consistency"] == -0.75 and "reward/consistency" not in refine[0]
  assert monitor[0]["own"] == 1  # A hook that was given in Python runs in the monitor stage.
  samples = read_lines(tmp_path / "whole/samples.jsonl")
  assert {s["example"].partition(":")[0] for s in samples} == {"rows.jsonl", "questions.jsonl"}

  for stop_at_call in (3, 3, 2):  # Within refining, just after the switch, and within monitoring.
    with pytest.raises(KeyboardInterrupt):
      train("broken", stop_at_call)
  assert train("broken") == 1
  for name in ("refine/metrics.jsonl", "metrics.jsonl", "samples.jsonl"):
    assert read_lines(tmp_path / "whole" / name) == read_lines(tmp_path / "broken" / name)
  weights = [(tmp_path / x / "hf/model.safetensors").read_bytes() for x in ("whole", "broken")]
  assert weights[0] == weights[1]

  saved = tmp_path / "broken/reformulation/questions.jsonl"
  saved.write_text(json.dumps(read_lines(saved)[0]))
  with pytest.raises(UserError, match="1 of 2 questions"):
    train("broken")
