import dataclasses
import json
import re
import signal
import threading
import types

import numpy as np
import pytest

import rl_lm
from rl_lm.config import changed
from rl_lm.errors import UserError
from rl_lm.model.tokenizer import byte_tokenizer
from rl_lm.recipes.heapa import scripted
from rl_lm.recipes.heapa.pool import Pool
from rl_lm.recipes.heapa.source import HeapSource
from rl_lm.recipes.heapa.teacher import read_verdict
from rl_lm.recipes.heapa.variants import read_draft, variant_of
from rl_lm.rewards.judges import Failure, Reply
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.types import Episode, Example, Score
from tests.commands.conftest import read_lines, small_config

ENCODE = PromptEncoder(byte_tokenizer(), instruction="Be brief.")


@pytest.mark.parametrize(
  ("text", "truncated", "draft"),
  [
    (" What is 3+4?\nDifficulty: 1.2", False, ("What is 3+4?", 1.2)),
    ("3+4? **Difficulty:** 9.\nProblem: and so", True, ("3+4?", 1.33)),
    ("3+4?\nAnswer: 7\nDifficulty: .1", False, ("3+4?", 0.75)),
    ("3+4?\nAnswer:\nDifficulty: hard", False, ("3+4?\nAnswer:", 1.0)),
    ("3+4?\n\nProblem: 1+1?\nNew problem: 2+2?", True, ("3+4?", 1.0)),
    ("3+4?", False, ("3+4?", 1.0)),
    ("What is 3+", True, ("", 1.0)),
  ],
)
def test_reading_a_draft(text, truncated, draft):
  assert read_draft(text, truncated) == draft


@pytest.mark.parametrize(
  ("reply", "outcome", "answer"),
  [
    (Reply(r"\boxed{\frac{1}{2}}, so \boxed{\frac{1}{2}}."), "accepted", r"\frac{1}{2}"),
    (Reply("<think>UNSOLVABLE?</think>The answer is $7$."), "accepted", "7"),
    (Reply("$x = 3 + 4 = 7$"), "accepted", "7"),
    (Reply(r"It is unsolvable, or \boxed{0}"), "unsolvable", ""),
    (Reply(r"\boxed{2} and \boxed{3}"), "unanswered", ""),
    (Reply("So x = 3 or x = 5"), "unanswered", ""),
    (Reply("So x = 2, x = -2"), "unanswered", ""),
    (Reply("With y = 2, x = 7"), "accepted", "7"),
    (Reply("The answer is not unique."), "unanswered", ""),
    (Reply("So x = 1", truncated=True), "unanswered", ""),
    (Reply(r"<clean>Add 3 and 4: 7.</clean> \boxed{7}"), "reworded", ""),
    (Reply(r"Between <clean> and </clean>. \boxed{7}"), "reworded", ""),
    (Failure("down"), "failed", ""),
  ],
)
def test_reading_a_verdict(reply, outcome, answer):
  assert read_verdict("Add 3 and 4.", reply)[:3] == (outcome, "Add 3 and 4.", answer)


def test_the_teacher_may_trim_a_variant():
  verdict = read_verdict("Sure! Add 3\nand 4. I get 8.", Reply(r"<clean> Add 3 and 4. </clean>= 7"))
  assert verdict[:3] == ("accepted", "Add 3 and 4.", "7")


def test_a_variant_has_its_originals_form_and_no_stale_column():
  chat = [{"role": "system", "content": "Box it."}, {"role": "user", "content": "1+1?"}]
  fields = {"prompt": chat, "gold": {"n": 2, "by": "me"}, "text": "1+1?", "solution": "It is 2."}
  variant = variant_of(Example("a:1", chat, "2", fields), 5, "1+2?", "3")
  new = [chat[0], {"role": "user", "content": "1+2?"}]
  assert variant == Example(
    "a:1/variant-5", new, "3", {"prompt": new, "gold": {"n": 3}, "text": "1+2?"}
  )
  assert chat[1]["content"] == "1+1?"
  assert variant_of(Example("", "p", "2", {"unit": "m"}), 1, "", "", ["unit"]).fields == {
    "unit": "m"
  }


class Teacher:
  """Answers 5, or as `replies` says, once `may_go` is set."""

  def __init__(self):
    self.replies, self.asked, self.may_go = {}, [], threading.Event()
    self.may_go.set()

  def generate(self, prompts, **_):
    assert self.may_go.wait(60) and threading.current_thread() is not threading.main_thread()
    problems = [re.search("(?s)<problem>\n(.*)\n</problem>", p[0]["content"])[1] for p in prompts]
    self.asked += problems
    return [self.replies.get(problem, Reply(r"\boxed{5}")) for problem in problems]


class Loop:
  """Drives a source on the prompts p0, p1, ..., with a policy that writes `self.write(problem)`."""

  def __init__(self, prompts=4, keys=(), **options):
    self.teacher, self.write, self.step = Teacher(), lambda p: f"{p}'\nDifficulty: 1.25", 0
    config = changed(rl_lm.load_config("heapa"), {"rollout.max_prompt_tokens": 30, **dict(keys)})
    with pytest.MonkeyPatch.context() as patch:
      patch.setattr(scripted, "make_judge", lambda **_: self.teacher)
      self.source = HeapSource(
        [Example(f"e{n}", f"p{n}", "1") for n in range(prompts)],
        config=config,
        encode=ENCODE,
        held_out=lambda: [Example("t", [{"role": "user", "content": "Held out?"}])],
        **{"variant_prompt": "~{problem}", "variant_opening": "!", "audits": 0, **options},
      )
    self.shuffled = self.source.pool  # The tests read better with the prompts in their order.
    self.source.pool = Pool(prompts, options.get("capacity", 999))

  def _generate(self, requests, sampling):
    asked = [re.fullmatch("~(.*)!", ENCODE.tokenizer.decode(r.prompt))[1] for r in requests]
    texts = map(self.write, asked)
    return [
      types.SimpleNamespace(tokens=ENCODE.tokenizer.encode(t), truncated=False) for t in texts
    ]

  def draw(self, count=2):
    decoder = types.SimpleNamespace(arch=types.SimpleNamespace(context_length=512))
    run = types.SimpleNamespace(seed=0, step=self.step, decoder=decoder, generate=self._generate)
    return self.source.examples(count, run)

  def observe(self, examples, rewards=(1, 1, 1, 0)):
    empty = np.zeros(0)
    blank = Episode(examples[0], (), empty, empty, empty)
    self.source.observe(
      [[dataclasses.replace(blank, example=e, score=Score(r)) for r in rewards] for e in examples]
    )
    self.step += 1
    return {k.removeprefix("heapa/"): v for k, v in self.source.step_metrics().items()}

  def run(self, steps, count=2):
    return [self.observe(self.draw(count)) for _ in range(steps)]


def test_training_goes_on_while_the_teacher_works_and_its_verdicts_come_at_the_delay():
  loop = Loop(prompts=8, delay=2)
  loop.teacher.may_go.clear()
  steps = loop.run(3)
  loop.source.get_state()  # Nor does a checkpoint wait.
  assert not loop.teacher.asked
  loop.teacher.may_go.set()
  steps += loop.run(1)
  assert [(s["written"], s["tokens"], s["accepted"]) for s in steps] == [
    *((0, 0, 0), (2, 40, 0), (2, 40, 0), (2, 40, 2))
  ]
  # Three of four right is 0.5, and the variant's difficulty is 1.25.
  assert [loop.source.pool.score(record) for record in (0, 8, 9)] == [0.5, 0.4, 0.4]
  assert {(e.prompt, e.answer) for e in loop.draw()} <= {(f"p{n}'", "5") for n in range(4)}

  quick = Loop(prompts=8, delay=2)
  quick.run(2)
  quick.source._teacher._worker.wait()
  assert quick.teacher.asked and quick.run(1)[0]["accepted"] == 0


def test_what_repeats_a_prompt_or_fails_a_check_is_rejected():
  written = [
    "P 1",
    "$held$ out",
    "new",
    "new",
    "x" * 30,
    "",
    "bad",
    "vague",
    "So, Held out?",
    "slow",
  ]
  written += ["1? The answer is 1."]
  loop = Loop(prompts=33)
  loop.write = lambda problem: written[int(problem[1:]) % 11]
  loop.teacher.replies = {
    "bad": Reply("UNSOLVABLE"),
    "vague": Reply("Hm."),
    "So, Held out?": Reply(r"<clean>Held out?</clean> \boxed{1}"),
    "slow": Failure("late"),
  }
  last = loop.run(3, count=11)[-1]
  counts = dict(accepted=1, duplicate=4, too_long=1, empty=1, unsolvable=1, unanswered=1, failed=1)
  assert {name: last[name] for name in counts} == counts and last["gives_answer"] == 1
  assert loop.teacher.asked[:6] == ["new", "new", "bad", "vague", "So, Held out?", "slow"]


def test_the_first_pass_is_in_an_order_that_the_seed_gives():
  pools = [Loop(prompts=20, keys={"seed": seed}).shuffled for seed in (0, 0, 1)]
  first, again, other = (pool.draw(20, np.random.default_rng(0)) for pool in pools)
  assert sorted(first) == sorted(other) != first == again != other


def test_the_teacher_is_audited_on_the_first_steps(caplog):
  loop = Loop(prompts=40, audits=4)
  assert [step.get("teacher_right") for step in loop.run(7)] == [None, None, 0, 0, 0, 0, None]
  assert caplog.text.count("The teacher solved 0 of the 4") == 1
  loop = Loop(audits=1)
  loop.teacher.replies = {f"p{n}": Reply(r"\boxed{1}") for n in range(4)}
  assert loop.run(3)[-1]["teacher_right"] == 1


def test_it_warns_of_a_run_too_short_for_the_heaps_and_of_rewards_out_of_range(caplog):
  loop = Loop(prompts=16, keys={"rl.steps": 3}, variants=0)
  loop.run(1)
  assert not caplog.text
  loop.observe(loop.draw(), rewards=(-1, 1))
  Loop(prompts=17, keys={"rl.steps": 3})
  assert "A reward of -1 lies outside" in caplog.text and "takes 3 steps" in caplog.text


def test_it_warns_once_if_no_variant_is_accepted(caplog):
  loop = Loop(prompts=64)
  loop.write = lambda problem: problem
  loop.run(5, count=16)
  assert caplog.text.count("No variant has been accepted") == 1 and "duplicate" in caplog.text


def test_a_teacher_that_keeps_failing_stops_the_run():
  for patience in (0, 2):
    loop = Loop(prompts=8, keys={"reward.patience": patience})
    loop.teacher.replies = {f"p{n}'": Failure("It is down.") for n in range(8)}
    assert loop.run(3)[-1]["failed"] == 2
    if patience:
      with pytest.raises(UserError, match=r"It is down.\nThat makes 2 whole batches"):
        loop.run(1)
    else:
      assert loop.run(1)[0]["failed"] == 2


def test_the_archive_returns_when_the_pool_runs_dry_or_a_refill_is_due():
  def reinserted(**options):
    return [step["reinserted"] for step in Loop(**options).run(5)]

  assert reinserted(variants=0) == [0, 0, 4, 0, 4]
  assert reinserted() == [0, 0, 0, 0, 0]  # Each variant takes its parent's place.
  assert reinserted(refill_every=3) == [0, 0, 0, 6, 0]


def test_variants_are_written_only_if_all_would_fit():
  assert Loop(capacity=4, variants=2).run(2)[1]["written"] == 4
  assert Loop(prompts=5, capacity=5, variants=3).run(2)[1]["written"] == 0


def test_only_valid_rewards_score_a_prompt_and_a_dropped_one_returns():
  loop = Loop(variants=0, reward_range=(-1, 1))
  loop.observe(loop.draw()[:1], rewards=(-1, None, 0))
  assert loop.source.pool.score(0) == -0.5 and np.isnan(loop.source.pool.score(1))
  loop.run(1)
  assert loop.draw()[0].id == "e1"
  with pytest.raises(UserError, match="which the collector changed"):
    loop.observe([Example("other", "p")])


def test_refills_within_a_step_draw_other_prompts_until_there_are_none():
  loop = Loop(prompts=5, variants=0)
  drawn = [example for _ in range(4) for example in loop.draw()]
  assert len(drawn) == 8 and [e.id for e in drawn[:5]] == [f"e{n}" for n in range(5)]
  assert loop.observe(drawn)["archive"] == 5


@pytest.mark.parametrize(
  ("options", "message"),
  [
    ({"capacity": 3}, "at least the 4 prompts"),
    ({"refresh": "paths"}, "path, child or none"),
    ({"delay": 0}, "heapa.delay is 0"),
    ({"variants": 1.5}, "a value such as 1"),
    ({"reward_range": (1, "a")}, "a wrong answer's reward"),
    ({"teacher_prompt": "Solve it."}, "with {problem} in it"),
    ({"capacty": 9}, "Did you mean 'capacity'"),
    (
      {
        "keys": {
          "rollout": {"collector": "dynamic_sampling", "max_staleness": 1},
          "mesh.sampler.devices": 1,
        }
      },
      "mesh.sampler.devices=0",
    ),
  ],
)
def test_bad_options_are_refused(options, message):
  with pytest.raises(UserError, match=message):
    Loop(**options)


def test_lessons_are_asked_as_variants_are_and_demonstrations_as_before(monkeypatch):
  @dataclasses.dataclass
  class Job:
    config: object
    encode: PromptEncoder
    demonstrations: list

  monkeypatch.setattr(scripted, "rlvr", lambda job: job)
  shown = [Example("a", "Double 4.", "8"), Example("b", "Why?", "So.")]
  job = scripted.teach_variants(Job(rl_lm.load_config("heapa:tiny"), ENCODE, shown), lessons=10)
  prompts = [ENCODE.tokenizer.decode(job.encode(example)) for example in job.demonstrations]
  assert prompts == ["Double 4.\n\nBe brief.", "Why?\n\nBe brief.", *["~Double 4."] * 20]
  allowed = {(f"Double {n}.", 0.9 if n < 4 else 1.1) for n in (1, 2, 3, 5, 6, 7, 8, 9)}
  assert {read_draft(example.answer, False) for example in job.demonstrations[2:]} <= allowed


def a_sum(text, truncated):
  """Reads whatever a random model wrote as one of a few problems. Three of them are held out."""
  return "{0}+{0}=".format(6 + sum(text.encode()) % 9), 1.25


def test_a_run_with_refills_and_stale_batches_resumes_exactly_from_within_a_step(
  tmp_path, monkeypatch
):
  config = small_config(tmp_path).unlock()
  config.teacher = {**rl_lm.load_config("heapa").teacher, "factory": f"{__name__}:Teacher"}
  config = changed(
    config,
    {
      "rollout": {"source": "heapa", "collector": "dynamic_sampling", "max_staleness": 1},
      "reward.name": f"{__name__}:rarely",
      "dynamic_sampling.rounds": 2,
      "heapa": dict(
        capacity=6, delay=2, refill_every=3, variant_tokens=8, variant_prompt="{problem}"
      ),
      "heapa.variant_opening": "",
      "rl.steps": 12,
      "eval.max_examples": 1,
    },
  )
  monkeypatch.setattr("rl_lm.recipes.heapa.variants.read_draft", a_sum)
  monkeypatch.setattr(HeapSource, "get_state", lambda self: pytest.fail("It copies the pool."))
  threads = set(threading.enumerate())
  rl_lm.train(config, whole := tmp_path / "whole")

  def stop(episodes, run):
    if run.step >= 6:
      signal.raise_signal(signal.SIGTERM)
    return {}

  with pytest.raises(SystemExit):
    rl_lm.train(config, run := tmp_path / "run", annotators=[stop])
  (saved,) = run.glob("checkpoints/rl/*/attachments/seam_0.json")
  assert all(json.loads(saved.read_text())[part] for part in ("variants", "pending", "drawn"))
  rl_lm.train(config, run)
  assert "teacher" not in [thread.name for thread in set(threading.enumerate()) - threads]

  def outputs(folder):
    patterns = ("hf/*.safetensors", "samples.jsonl", "variants/*", "checkpoints/rl/12/*/seam_*")
    files = [path.read_bytes() for p in patterns for path in sorted(folder.glob(p))]
    return read_lines(folder / "metrics.jsonl"), files

  assert outputs(run) == outputs(whole)
  lines = read_lines(whole / "metrics.jsonl")
  for name in ("accepted", "evicted", "reinserted", "drawn_variants"):
    assert any(line[f"heapa/{name}"] for line in lines), name
  assert any(line["sampling/rounds"] == 2 for line in lines)
  verdicts = [line for path in whole.glob("variants/*") for line in read_lines(path)]
  assert {v["outcome"] for v in verdicts if v["problem"] in ("7+7=", "8+8=")} == {"duplicate"}


def rarely(completions, **kwargs):
  return [float(sum(text.encode()) % 3 == 0) for text in completions]
