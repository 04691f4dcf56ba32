import dataclasses
import json
import types
from pathlib import Path

import numpy as np
import pytest

import rl_lm
from rl_lm.config import changed
from rl_lm.data import read_examples
from rl_lm.errors import UserError
from rl_lm.model.tokenizer import Tokenizer, byte_tokenizer
from rl_lm.objectives.advantages import grpo_advantage
from rl_lm.recipes.stc import traces
from rl_lm.recipes.stc.advantage import CritiqueTokens, StcAdvantage
from rl_lm.recipes.stc.f1 import CritiqueF1, f1_figures
from rl_lm.recipes.stc.inference import Inference
from rl_lm.recipes.stc.labelled import LABELLED, LabelledSteps
from rl_lm.recipes.stc.markup import Markup, split_steps
from rl_lm.recipes.stc.rewards import CONSISTENCY, FORMAT, OutsideCritiques, outside_critiques
from rl_lm.recipes.stc.sums import SumChecker, step_is_right
from rl_lm.recipes.stc.teacher import Question, Teacher
from rl_lm.recipes.stc.writer import TraceWriter
from rl_lm.rewards import make_reward
from rl_lm.rewards.judges import Failure, Reply
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.rollout.scoring import score_groups
from rl_lm.sampling import Completion, SamplingParams
from rl_lm.types import Example, Score
from tests.commands.conftest import read_lines, small_config, write_rows
from tests.helpers import episode, tiny_card

BYTES, MARKUP, MATH = tiny_card().tokenizer, Markup(), make_reward("math")


def critique(verdict, why="Checked."):
  return f"<critic>{why}<score>{verdict}</score></critic>"


def trace(*verdicts, answer=7):
  steps = [*["Think."] * (len(verdicts) - 1), f"#### {answer}"]
  return "\n\n".join(
    s + ("" if v is None else critique(v)) for s, v in zip(steps, verdicts, strict=True)
  )


def annotated(episodes, tokenizer=BYTES):
  columns = CritiqueTokens()(episodes, types.SimpleNamespace(tokenizer=tokenizer))
  return [e.with_columns(**{k: v[i] for k, v in columns.items()}) for i, e in enumerate(episodes)]


def group(*texts):
  """Scores and annotates responses to a problem whose answer is 7."""
  sampled = [episode([1], BYTES.encode(text) + BYTES.stop_ids) for text in texts]
  asked = Example("test:1", "3+4=", "7")
  sampled = [
    dataclasses.replace(e, example=asked, text=t) for e, t in zip(sampled, texts, strict=True)
  ]
  return annotated(score_groups(OutsideCritiques(MATH), [sampled])[0])


def on_tokens(episodes, inside, **weights):
  """Returns each episode's one advantage inside or outside its critiques."""
  (found,) = StcAdvantage(**weights)([episodes])
  pairs = zip(episodes, found, strict=True)
  return [np.unique(a[e.columns["critique"] == inside]).item() for e, a in pairs]


def test_the_worked_group():
  four = group(trace(1, 1), trace(1, 0), trace(1, 0, answer=8), trace(None, 1, answer=8))
  assert [e.score.total for e in four] == [1, 1, 0, 0]
  assert [e.score.parts[CONSISTENCY] for e in four] == [1, 0, 1, 0]
  assert [e.score.parts[FORMAT] for e in four] == [1, 1, 1, 0.5]
  assert on_tokens(four, False) == pytest.approx([0.916, 0.916, -0.816, -1.016], abs=1e-3)
  assert on_tokens(four, True) == pytest.approx([1.782, 0.050, 0.050, -1.882], abs=1e-3)
  for ours, grpos in zip(
    *StcAdvantage(critique=0, format=0)([four]), *grpo_advantage([four]), strict=True
  ):
    np.testing.assert_allclose(ours, grpos, rtol=1e-6)


def test_only_the_last_verdict_is_rewarded_and_only_on_critiques():
  others = trace(1, 1), trace(0, 0, answer=8)
  plain, last, earlier = (group(trace(*v), *others) for v in ((1, 1), (1, 0), (0, 1)))
  assert on_tokens(plain, False) == on_tokens(last, False)
  assert on_tokens(plain, True)[0] > on_tokens(last, True)[0]
  assert [e.score for e in plain] == [e.score for e in earlier]


def test_a_group_that_is_all_wrong_still_trains_the_critic():
  wrong = group(trace(0, answer=8), trace(1, answer=9))
  assert on_tokens(wrong, False) == [0, 0]
  keeps = outside_critiques(COLLECT, config=rl_lm.load_config("stc")).keeps
  assert keeps(wrong) and not keeps(group(trace(1, answer=8), trace(1, answer=9)))
  assert on_tokens(wrong, True) == pytest.approx([0.7071, -0.7071], abs=1e-4)


def test_the_dense_term_and_a_failed_reward_that_enters_no_statistic():
  *three, failed = group(trace(1, 1), trace(1, 0), trace(0, 1, 0), trace(0, 0))
  four = [*three, dataclasses.replace(failed, score=Score(None))]
  (found,) = StcAdvantage(reason=0, critique=0, format=0, dense=1)([four])
  expected = [1.6036, 0.8018], [-0.2673, -1.0690], [-1.3363, -0.2673, -1.0690], [0, 0]
  for e, advantages, steps in zip(four, found, expected, strict=True):
    marks = np.isin(e.tokens, BYTES.encode("T#")) & (e.columns["critique"] == 0)
    assert advantages[marks][: len(steps)] == pytest.approx(steps, abs=1e-4)
    assert not advantages[e.columns["critique"] == 1].any() and advantages[-1] == 0


@pytest.mark.parametrize(
  ("text", "right", "form", "consistent"),
  [
    (trace(1, None, 1), 1, 2 / 3, 1),
    (trace(1, None), 1, 1 / 2, 0),
    ("", 0, 0, 0),
    (critique(0), 0, 0, 0),
    ("#### 7" + critique(2), 1, 0, 0),
    ("#### 7" + critique(1, why=""), 1, 0, 0),
    ("#### 7" + critique(0) + critique(1), 1, 1 / 2, 0),
    ("#### 7" + critique(1, why="<score>0</score>"), 1, 0, 0),
    ("#### 7\n" + critique(1, why="One.\n\nTwo."), 1, 1, 1),
    ("#### 8" + critique(0, why="No:\n#### 7\n"), 0, 1, 1),
    ("#### 7" + critique(1, why=r"Not \boxed{8}."), 1, 1, 1),
    ("#### 8\n<critic>Never closed:\n#### 7", 0, 0, 0),
    ("Think.<critic>Never closed.\n\n#### 7" + critique(1), 1, 1 / 2, 1),
  ],
)
def test_the_answer_is_graded_outside_critiques_whatever_their_form(text, right, form, consistent):
  (score,) = (e.score for e in group(text))
  assert (score.total, score.parts[FORMAT], score.parts[CONSISTENCY]) == (right, form, consistent)


def test_the_mask_follows_the_sampled_ids_and_leaves_the_answer_outside():
  backend = byte_tokenizer().backend
  backend.add_tokens(["7<", "ok", "\n<", ">\n"])
  tokenizer = Tokenizer(backend)
  rest = "ok<score>1</score></critic"
  sampled = ["a", "\n<", *"critic>", *rest, ">\n", "\n", "7<", *"critic>", *rest, ">"]
  ids = [token for piece in sampled for token in tokenizer.encode(piece)]
  assert len(ids) == len(sampled) != len(tokenizer.encode("".join(sampled)))
  whole = episode([1], [*ids, *tokenizer.stop_ids])
  prefixed = dataclasses.replace(episode([1, *ids[:3]], whole.tokens[3:]), spent=3)
  mask, after_prefix = (
    e.columns["critique"].tolist() for e in annotated([whole, prefixed], tokenizer)
  )
  assert mask == [0, *[1] * (9 + len(rest)), 0, 0, *[1] * (8 + len(rest)), 0]
  assert after_prefix == mask[3:]


def test_solutions_split_at_blank_lines_or_else_at_lines():
  assert split_steps("a\nb\n#### 3\n") == ["a", "b\n#### 3"]
  assert split_steps("a\nb\n \n\nc\n\n#### 3") == ["a\nb", "c\n#### 3"]
  assert split_steps("So\n\\[\nx\n\ny\n\\]\nb\n--") == ["So\n\\[\nx\ny\n\\]", "b\n--"]
  assert split_steps("Well.\n\n1. a\n2. b") == ["Well.", "1. a", "2. b"]


def test_f1_is_the_harmonic_mean_of_the_class_accuracies():
  assert f1_figures("step", 10, 9, 2, 1)["step_f1"] == pytest.approx(0.6429, abs=1e-4)
  assert list(f1_figures("step", 10, 10, 2, 0).values()) == [0, 1, 0]
  assert list(f1_figures("step", 10, 9, 0, 0).values()) == [None, 0.9, None]
  five = group(trace(1), trace(1), trace(None), trace(0, answer=8), trace(1, answer=8))
  assert CritiqueF1()([five], None) == pytest.approx(
    {FORMAT: 0.8, CONSISTENCY: 0.6, "answer_f1": 4 / 7}
    | {"right_answer_accuracy": 2 / 3, "wrong_answer_accuracy": 1 / 2}
  )


MR_MATH = "model_output_solution_first_error_step"


@pytest.mark.parametrize(
  ("row", "labels", "first"),
  [
    ({"steps": [*"abc"], "mistake_index": 1, "answer": "1", "target": "2"}, [1, 0], "2"),
    ({"steps": "a\nb", "mistake_index": None}, [1, 1], "0"),
    ({"steps": [*"ab"], "mistake_index": 0.0}, [0], "1"),
    ({"model_output_step_format": [["a"], ["b"], ["c", "d"]], MR_MATH: 2}, [1, 0], "2"),
    ({"model_output_step_format": [["a"]], MR_MATH: "N/A"}, [1], "0"),
    ({"steps": [*"abc"], "labels": [None, False, True]}, [None, 0, 1], "2"),
  ],
)
def test_labelled_rows_end_at_the_first_wrong_step(tmp_path, row, labels, first):
  path = write_rows(tmp_path / "rows.jsonl", [{"input": "?", **row}])
  (example,) = read_examples(path, row_function=LabelledSteps())
  assert example.fields[LABELLED] == [list(pair) for pair in zip("abc", labels, strict=False)]
  assert example.answer == first


@pytest.mark.parametrize(
  ("row", "complaint"),
  [
    ({"steps": ["a"], "mistake_index": 1}, "count from 0 to 0"),
    ({"steps": ["a"], "mistake_index": True}, "count from 0 to 0"),
    ({"steps": ["a"], "labels": [1, 0]}, "each of 1 steps"),
    ({"steps": [], "mistake_index": None}, "one or more texts"),
    ({"steps": ["a"], "error": 0}, "label_field to two of: steps, error"),
    ({"steps": ["a", "b"], "labels": 1}, "label_field to two of"),
  ],
)
def test_bad_labels_are_refused(row, complaint):
  with pytest.raises(UserError, match=complaint):
    LabelledSteps()(row)


class Scripted:
  """A run whose policy answers a prompt's text with `reply`."""

  seed = step = version = 0
  tokenizer = BYTES

  def __init__(self, reply, context=1000):
    self.reply, self.asked, self.params = reply, [], {"policy": None}
    self.decoder = types.SimpleNamespace(arch=types.SimpleNamespace(context_length=context))

  def generate(self, requests, sampling, model="policy"):
    assert all(
      len(r.prompt) + sampling.max_new_tokens <= self.decoder.arch.context_length for r in requests
    )
    self.asked += (texts := [BYTES.decode(request.prompt) for request in requests])
    written = (np.array(BYTES.encode(self.reply(text)) + BYTES.stop_ids) for text in texts)
    return [Completion(t, t >= 0, 0 * t, 0.0 * t, 0.0 * t, None, False) for t in written]

  stream = generate

  def score(self, reward, groups, count):
    return score_groups(reward, groups)

  def at_step(self, step):
    return self


COLLECT = GroupCollector(PromptEncoder(BYTES), SamplingParams(200), 1, MATH)


def test_given_steps_are_critiqued_one_by_one(caplog):
  def reply(text):
    step = text.removesuffix("\n<critic>")[-1]
    return " Hm." if step == "?" else f" Hm. <score>{int(step != 'x')}</score></critic>\n"

  rows = [("axb", 1), ("ab", None), ("xa", 1), ("a?", 1), (["a" * 900, "x"], 1)]
  examples = [
    Example("row", "Q", "", LabelledSteps()({"steps": [*steps], "mistake_index": first}))
    for steps, first in rows
  ]
  groups = Inference(COLLECT)(examples, run := Scripted(reply))
  assert [e.score.total for (e,) in groups] == [1, 1, 0, 0, 0]
  assert "Qa\n<critic> Hm. <score>1</score></critic>\n\nx\n<critic>" in run.asked
  assert len(run.asked) == 8 and "1 labelled solutions outgrew" in caplog.text
  assert CritiqueF1()(groups, run) == pytest.approx(
    {FORMAT: 0.7, "step_f1": 4 / 11, "right_step_accuracy": 4 / 6, "wrong_step_accuracy": 1 / 4}
    | {"right_steps": 6, "wrong_steps": 4}
  )


def test_compact_mode_flags_the_prompt_as_the_warm_start_did():
  chat = [{"role": "system", "content": "S"}, {"role": "user", "content": "Q"}]
  given = [Example("1", chat, trace(1, 1)), Example("2", "R", trace(0, 1))]
  *full, short = traces.with_compact(given, MARKUP, 1.0, seed=0)
  assert full == given == traces.with_compact(given, MARKUP, 0.0, seed=0)
  assert short.answer == "Think.\n\n#### 7"
  run, asked = Scripted(lambda text: "#### 7", context=205), [Example("1", chat, "7")]
  for mode in ("full", "compact"):
    assert Inference(COLLECT, mode=mode)(asked, run)[0][0].score.total == 1
  assert run.asked == ["S\n\nQ", "S\n\nQ\n\nWrite no critiques."]
  assert run.asked[1] == BYTES.decode(COLLECT.encode(short))


def test_collectors_that_would_hide_the_critiques_are_refused():
  with pytest.raises(ValueError, match="must be the first"):
    outside_critiques(lambda examples, run: [])
  with pytest.raises(ValueError, match=r"eval\.collector=inference"):
    LabelledSteps(config=rl_lm.load_config("grpo"))
  with pytest.raises(UserError, match="needs outside_critiques"):
    StcAdvantage()([annotated([episode([1], [2])])])


def test_the_exact_teacher_marks_one_step_for_a_slip_and_the_answer_last():
  steps = ["1+2=4", "4+3=7", "7+4=11\nA:11"]
  assert [step_is_right("1+2+3+4=", steps, place) for place in range(3)] == [False, True, True]
  questions = [Question("1+2+3+4=", steps, place, (place,)) for place in range(3)]
  assert Teacher(SumChecker(), 1.0, 8).critique(questions) == [("3", 0), ("7", 1), ("11", 0)]


def test_an_unsure_teachers_verdict_is_drawn_at_the_temperature():
  unsure = types.SimpleNamespace(
    generate=lambda chats, **_: [Reply("It is.\nOr is", truncated=True)] * len(chats),
    probabilities=lambda chats, verdicts: [np.array([2 / 3, 1 / 3])] * len(chats),
  )
  found = Teacher(unsure, 0.5, 8).critique([Question("Q", ["a"], 0, (n,)) for n in range(1000)])
  assert {why for why, _ in found} == {"It is."}
  assert np.mean([verdict for _, verdict in found]) == pytest.approx(0.8, abs=0.03)


class Tutor:
  """Solves every problem with 7, passes what ends in 7 or 9, and fails on the `down` problems."""

  asked: list[str] = []  # noqa: RUF012
  down = ""

  def generate(self, chats, **options):
    Tutor.asked += (texts := [chat[0]["content"] for chat in chats])
    return [self._reply(text) for text in texts]

  def _reply(self, text):
    if any(f"Q{mark}" in text for mark in self.down):
      return Failure("Down.")
    return Reply("<critic>" if "Qm" in text else "Ok" if "<step>" in text else "So\n\n#### 7")

  def probabilities(self, chats, verdicts):
    passed = (chat[0]["content"].partition("\n</step>")[0][-1] in "79" for chat in chats)
    return [np.array([yes, not yes], float) for yes in passed]


@pytest.fixture
def config(tmp_path, monkeypatch):
  monkeypatch.setattr(Tutor, "asked", [])
  monkeypatch.chdir(tmp_path)
  config = rl_lm.load_config("stc")
  config.teacher.factory = f"{__name__}:Tutor"
  return config


def written(config, examples, reply=lambda text: "#### 8", fixed=False):
  job = types.SimpleNamespace(config=config, demonstrations=examples, encode=PromptEncoder(BYTES))
  job.run, job.workdir = Scripted(reply), types.SimpleNamespace(path=Path("run"))
  job.method = types.SimpleNamespace(reward=MATH)
  return traces.critiqued_traces(job, TraceWriter(job, 2, 0.7, 8, config.stc.hindsight), 100, fixed)


def test_the_teacher_critiques_and_the_filter_drops(config, monkeypatch):
  monkeypatch.setattr(Tutor, "down", "f")
  config.stc.hindsight = False
  answers = {"a": "7", "b": "7\ny\n#### 7", "c": "x\ny\n#### 7", "m": "x\n#### 7", "f": "7"}
  answers["l"] = "x\n" * 20 + "#### 7"
  examples = [Example(name, f"Q{name}", answer) for name, answer in answers.items()]
  kept = written(config, examples, lambda text: "#### 9" if text in "QbQc" else "#### 8")
  right, wrong = (f"\n<critic> Ok <score>{verdict}</score></critic>" for verdict in (1, 0))
  assert sorted((e.prompt, e.answer) for e in kept) == [
    ("Qa", f"#### 8{wrong}"),
    ("Qa", f"So\n#### 7{right}"),
    ("Qb", f"7{right}\n\ny\n#### 7{right}"),
    ("Ql", f"#### 8{wrong}"),
  ]
  assert sum("Ql" in text for text in Tutor.asked) == 1
  dropped = {"repeated": 6, "failed": 2, "malformed": 2, "too_long": 1, "misjudged": 3}
  summary = json.loads(Path("run/critiques/summary.json").read_text())
  assert list(summary.pop("teacher").values()) == pytest.approx([30 / 43, 5 / 6, 3 / 5])
  assert summary == {
    "solutions": 18,
    "right": 2,
    "wrong": 2,
    "with_hindsight": 0,
    "dropped": dropped,
  }
  own = read_examples("run/critiques/traces.jsonl", answer_field="trace")
  assert [(e.prompt, e.answer) for e in own] == [(e.prompt, e.answer) for e in kept]


def test_hindsight_mends_only_the_verdicts_that_are_known(config):
  kept = written(config, [Example("1", "Q", "x\ny\n#### 7")], lambda text: "z\ny\n#### 9")
  assert [[step.verdict for step in MARKUP.steps(e.answer)] for e in kept] == [[1, 1], [0, 0]]
  told = [text.rpartition("\n")[2].partition(".")[0] for text in Tutor.asked[4:]]
  assert told == ["The step is right", "The final answer is wrong"]


def test_a_worked_column_is_graded_against_the_answer_column(config):
  config.supervised.target_field = "worked"
  kept = written(config, [Example("1", "Q", "#### 8", {"Answer": 7, "worked": "#### 8"})])
  assert [MARKUP.steps(e.answer)[0].verdict for e in kept] == [0]


def test_writing_goes_on_after_an_outage_and_never_takes_another_teachers_work(config, monkeypatch):
  monkeypatch.setattr(traces, "PART_SIZE", 1)
  examples = [Example(name, f"Q{name}", "7") for name in "abcd"]
  whole, calls = written(changed(config, {"teacher.model": "other"}), examples), len(Tutor.asked)
  with monkeypatch.context() as patch, pytest.raises(UserError, match="Down"):
    patch.setattr(Tutor, "down", whole[-1].id)
    written(config, examples)
  assert len(Tutor.asked) > 1.75 * calls
  Tutor.asked.clear()
  assert written(config, examples) == whole and len(Tutor.asked) == calls / 4
  assert written(config, examples, fixed=True) == whole and len(Tutor.asked) == calls / 4
  with pytest.raises(UserError, match=r"stc\.attempts changed"):
    written(changed(config, {"stc.attempts": 3}), examples, fixed=True)


def test_own_traces_need_no_teacher_but_a_critique_of_every_step(config):
  config.teacher.factory, own = "missing.py:Teacher", [Example("own:1", "Q", trace(0, 1))]
  assert written(config, own) == own
  with pytest.raises(UserError, match="own:2: step 1 of the trace"):
    written(config, [*own, Example("own:2", "Q", trace(None, 1))])


@pytest.fixture
def small(config, tmp_path):
  """Has the shapes of the other tests' small runs."""
  plain = small_config(tmp_path)
  config.update(
    {
      key: plain[key].to_dict()
      for key in ("model", "data", "mesh", "reward", "rollout", "optimizer")
    }
  )
  config.rollout.collector, config.optimizer.measure_spectrum_every = "outside_critiques", 0
  config.markup.update(critic="[", score="|", score_end="", critic_end="]", compact_flag="!")
  config.supervised.update(steps=3, batch_size=2)
  config.rl.steps, config.inference.critique_tokens = 2, 8
  return config


def test_a_run_on_own_traces_resumes_exactly_and_measures_f1(small, tmp_path, monkeypatch):
  rows = [{"question": "1+1=", "answer": f"{n}[a|{int(n == 2)}]"} for n in range(4)]
  small.supervised.data = write_rows(tmp_path / "own.jsonl", rows)
  labelled = write_rows(
    tmp_path / "steps.jsonl", [{"input": "1+1=", "steps": [*"ab"], "labels": [1, 0]}]
  )
  small.data.update(eval=f"steps={labelled}", row_function="labelled_steps")
  assert rl_lm.train(small, "whole")["after"]["wrong_steps"] == 1

  def stop(self, metrics, samples=()):
    if self._state.run.step == 2:
      raise KeyboardInterrupt

  small.checkpoint.every = 1
  with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
    patch.setattr("rl_lm.training.stage.Stage.log", stop)
    rl_lm.train(small, "parts")
  assert [path.name for path in Path("parts/checkpoints/supervised").iterdir()] == ["1"]
  rl_lm.train(small, "parts")
  assert len({Path(run, "hf/model.safetensors").read_bytes() for run in ("whole", "parts")}) == 1
  lines = read_lines(Path("parts/metrics.jsonl"))
  assert all(line["grad_norm"] > 0 and f"reward/{CONSISTENCY}" in line for line in lines)


@pytest.mark.parametrize(
  ("key", "value"),
  [
    ("stc.problems", 0),
    ("stc.compact_share", 1.5),
    ("stc_advantage.dense", -1.0),
    ("markup.critic", ""),
    ("inference.mode", "short"),
    ("teacher.factory", "missing.py:Teacher"),
  ],
)
def test_bad_options_are_refused_before_any_weights_load(small, monkeypatch, key, value):
  monkeypatch.setattr("rl_lm.commands.models.initial_params", lambda *_: pytest.fail("Loaded."))
  with pytest.raises(UserError, match=key):
    rl_lm.train(changed(small, {key: value}), "run")
