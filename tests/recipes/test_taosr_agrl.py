import dataclasses
import json
import shutil
import types

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rl_lm
from rl_lm.commands import datasets, resolve
from rl_lm.config import changed
from rl_lm.errors import UserError
from rl_lm.objectives import ADVANTAGES
from rl_lm.recipes.taosr_agrl import selection, with_some_hints
from rl_lm.recipes.taosr_agrl.replay import GuidedReplay
from rl_lm.recipes.taosr_agrl.reward import RuleFigures, RuleReward
from rl_lm.recipes.taosr_agrl.rows import GradedRows
from rl_lm.recipes.taosr_agrl.rules import load_table
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.scoring import score_groups
from rl_lm.rollout.wrappers import difficulty_filter, dynamic_sampling
from rl_lm.sampling import Completion, SamplingParams
from rl_lm.training.metrics import rollout_metrics
from rl_lm.training.run import Run
from rl_lm.types import Example, Outcome
from tests.commands.conftest import read_lines, write_rows
from tests.rewards.episodes import episode

CONFIG = rl_lm.load_config("taosr_agrl")
TRIAGE = """\
harm,odds,watched,action
none,*,*,ignore
mild|grave,low,yes,ignore
mild,low,no,log
mild,high,*,log
grave,low,no,page
grave,high,*,page
"""


def config_with(tmp_path, rules=TRIAGE, **keys):
  (tmp_path / "rules.csv").write_text(rules)
  return changed(CONFIG, {"graded_rows.rules": str(tmp_path / "rules.csv"), **keys})


def example(prompt="Q", **gold):
  gold = gold or dict(category=2, attribute=3, relevance=2)
  row = GradedRows(config=CONFIG, instruct=False)({"prompt": prompt, **gold})
  return Example(str(prompt), row["prompt"], row["answer"], row)


def response(grades):
  """`2342` is the opening grade, category, attribute and the conclusion."""
  names = ("relevance", "category", "attribute", "relevance")
  return "\n".join(f"{name}: {grade}" for name, grade in zip(names, grades, strict=False))


def answered(asked, *texts, **others):
  return [dataclasses.replace(episode(text, **others), example=asked) for text in texts]


def rewards(asked, responses, **options):
  group = answered(asked, *map(response, responses.split()))
  return [score.total for score in RuleReward(config=CONFIG, **options)(group)]


def read(config, source):
  return list(datasets.read_source(config, str(source), "train", resolve.reward_of(config)))


def test_the_reward_and_its_advantages():
  assert rewards(example(), "2232 2242 2332 3333 2442 2233") == [1, 0.6, 0.4, 0, 0, 0.8]
  assert rewards(example(), "3333 2242", leak=1.0) == [0.6, 0.6]
  assert rewards(example(), "3333", leak=0.5) == [0.3]
  assert rewards(example(), "2442 3232 223", outcome_only=True) == [1, 0, 0]
  assert rewards(example(), "2242 2332", weights=(3, 1), reasoning=0.6) == [0.9, 0.1]
  group = answered(example(), *map(response, ["2232", "2242", "2332", "3333"]))
  (scored,) = ADVANTAGES["grpo"](score_groups(RuleReward(config=CONFIG), [group]))
  assert [x[0] for x in scored] == pytest.approx([1.2010, 0.2402, -0.2402, -1.2010], abs=1e-4)


def test_without_gold_for_a_dimension_any_grade_that_the_rules_allow_is_right():
  assert rewards(example(relevance=3), "3343 3433 3443 3243 3223 4444") == [1, 1, 0, 0.4, 0, 0]
  assert rewards(example(relevance=1), "1141 1444") == [1, 0]
  assert rewards(example(relevance=3, category=4), "3433 3443 3333") == [1, 0.4, 0.6]


@pytest.mark.parametrize(
  ("text", "total"),
  [
    ("\n**Relevance:** 2.\nQuery: a lamp\n- attribute: 3\nCategory: 2\nSo\nrelevance:2\n", 1),
    ("<think>\n</think>\n\n" + response(["2 (a mismatch)", "2", "3", "2"]), 1),
    (response("2232").replace(": ", "\N{FULLWIDTH COLON}"), 1),
    (f"I think:\n{response('2232')}", None),
    (f"{response('2232')}\nor not", None),
    (f"{response('2232')}\nrelevance: 2", None),
    (response("2232").replace("attribute", "attribute: 4\nattribute"), None),
    (response(["2", "2 or 3", "3", "2"]), None),
    (response("2252"), None),
    ("", None),
  ],
)
def test_the_form_of_a_response(text, total):
  (score,) = RuleReward(config=CONFIG)(answered(example(), text))
  assert (score.total, score.outcome) == ((1, "correct") if total else (0, "malformed"))


def test_a_truncated_response_is_malformed():
  (score,) = RuleReward(config=CONFIG)(answered(example(), response("2232"), truncated=True))
  assert score.outcome == Outcome.MALFORMED


def test_the_figures():
  asked = [example(), example(relevance=4), example(relevance=1)]
  given = [("2232", "4444"), ("4444", "4343"), ("2222", "11")]
  groups = [answered(e, *map(response, own)) for e, own in zip(asked, given, strict=True)]
  # Grade 2 has 1 hit, 1 miss and 1 false alarm; grade 4 has 2, 0 and 1; grade 1 has 0, 2 and 0.
  assert RuleFigures(config=CONFIG)(groups, None) == pytest.approx(
    {"accuracy": 1 / 2, "f1/1": 0, "f1/2": 1 / 2, "f1/4": 4 / 5, "macro_f1": 1.3 / 3}
    | {"rule_adherence": 5 / 6, "self_consistency": 4 / 6}
    | {"accuracy/category": 2 / 4, "accuracy/attribute": 3 / 4}
  )


def test_a_users_table_and_columns(tmp_path):
  keys = {"graded_rows.columns": "odds=chance", "graded_rows.labels": "Y=yes, N=no"}
  config = config_with(tmp_path, **keys, data={"prompt_field": "{host}: {alert}"})
  (path := tmp_path / "rows.csv").write_text(
    "host,Alert,harm,chance,watched,action\na,disk,GRAVE,low,N,\nb,fan,,low,,log\n"
  )
  first, second = read(config, path)
  assert (first.answer, second.answer) == ("page", "log")
  assert first.prompt.startswith(
    "a: disk\n\nIf harm is none, action is ignore.\nIf harm is mild or"
  )
  assert "\nodds: low or high\n" in first.prompt
  shown = "action: log\nharm: mild\nodds: low\nwatched: no\naction: log"
  assert second.fields["demonstration"] == shown
  scores = RuleReward(config=config)(answered(second, shown, shown.replace("mild", "grave")))
  assert [score.total for score in scores] == pytest.approx([1, 1.6 / 3])


@pytest.mark.parametrize(
  ("rules", "message"),
  [
    (TRIAGE.replace("mild,low,no,log\n", ""), "no rule covers harm mild, odds low, watched no"),
    (
      TRIAGE + "*,high,no,log\n",
      "for harm none, odds high, watched no, line 2 gives action ignore and line 8 gives log",
    ),
    (TRIAGE + "mild,,no,log\n", r"csv:8: 'odds' is ''"),
    (TRIAGE + "mild,low,no,log|page\n", "csv:8: the last column, 'action', must be one grade"),
    (TRIAGE + "Mild,low,no,log\n", "both 'mild' and 'Mild'"),
    ("a,b,c\n1,*,1\n2,*,2\n", "'b' names fewer than two grades"),
    ("a:b,c\n1,1\n2,2\n", "could not begin a line with 'a:b'"),
    ("a\n1\n2\n", "needs a column for each dimension"),
    ("a,b\n", "has no rules"),
  ],
)
def test_a_bad_table_is_refused(rules, message, tmp_path):
  with pytest.raises(UserError, match=message):
    resolve.reward_of(config_with(tmp_path, rules))


def test_gold_that_breaks_the_table_is_refused_or_dropped(tmp_path, caplog):
  rows = [dict(prompt="a", category=2.0, attribute=3), dict(prompt="b", category=2, relevance=3)]
  path = write_rows(tmp_path / "rows.jsonl", rows)
  with pytest.raises(
    UserError, match=r"l:2: .*category 2 gives relevance 1 or 2, but the row has 3"
  ):
    read(CONFIG, path)
  assert [e.answer for e in read(changed(CONFIG, {"graded_rows.drop_broken": True}), path)] == ["2"]
  assert "1 with gold grades that break the rules" in caplog.text
  write_rows(tmp_path / "rows.jsonl", [dict(prompt="a", category="shoes", label=1)])
  with pytest.raises(UserError, match="'category' is 'shoes', but the grades of category are 1, 2"):
    read(CONFIG, path)
  assert read(changed(CONFIG, {"graded_rows.columns": "category="}), path)[0].answer == "1"
  assert "has no column 'attribute'" in caplog.text


def test_a_column_that_the_prompt_leaves_out_is_named(tmp_path, caplog):
  row = dict(question="shoes", passage="boots", category=2, attribute=3)
  read(CONFIG, write_rows(tmp_path / "rows.jsonl", [row]))
  assert "leaves out the columns 'passage'. " in caplog.text


def test_the_layouts_of_esci(tmp_path, caplog):
  def found(source, **options):
    options = {"instruct": False, "item_characters": 14, **options}
    return [(e.prompt, e.answer) for e in read(changed(CONFIG, {"graded_rows": options}), source)]

  def parquet(name, rows):
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / name)
    return str(tmp_path / name)

  expected = [("Query: mug\nItem: Tin mug & lid", "4"), ("Query: mug\nItem: Taza", "2")]
  (joined := tmp_path / "joined.csv").write_text(
    'query,product_text,esci_label\nmug,"<b>Tin</b>\nmug &amp; lid too",E\nmug,Taza,Complement\n'
  )
  assert found(joined) == expected
  pairs = [("1", "us", "E"), ("1", "es", "C"), ("2", "us", "S")]
  names = ("product_id", "product_locale", "esci_label")
  rows = [dict(zip(names, pair, strict=True), query="mug") for pair in pairs]
  official = parquet("examples.parquet", rows)
  products = [
    dict(id="1", locale="us", title="Tin mug", description="& lid too"),
    dict(id="1", locale="es", title="Taza", description=None),
  ]
  table = parquet("products.parquet", [{f"product_{k}": p[k] for k in p} for p in products])
  feed = write_rows(tmp_path / "feed.jsonl", [{"fields": product} for product in products])
  assert found(official, products=table) == found(official, products=feed) == expected
  assert "1 with no query, or no text for their product" in caplog.text
  with pytest.raises(UserError, match="Name the file of products in"):
    found(official)


class Scripted:
  """A run whose policy gives the responses `plain` in turn, or `guided` if it sees a hint."""

  seed = step = version = 0
  tokenizer = types.SimpleNamespace(decode=lambda ids: response(bytes(ids).decode()))

  def __init__(self, plain, guided="2232 2242"):
    self.scripts, self.prompts = (plain.split(), guided.split()), []

  def stream(self, requests, sampling, model):
    for request in requests:
      self.prompts.append(bytes(request.prompt).decode())
      script = self.scripts["Hint" in self.prompts[-1]]
      tokens = np.array(list(script[request.seed[-1] % len(script)].encode()))
      ones = np.ones(len(tokens))
      yield Completion(tokens, tokens > -1, 0 * tokens, -ones, ones, None, False)

  def score(self, reward, groups, count):
    return score_groups(reward, groups)

  def logprobs(self, episodes):
    return [np.full(len(e.tokens), -7.0 * len(e.context)) for e in episodes]


def replay(size=16, **options):
  def encode(asked):
    return tuple(str(asked.prompt).encode())

  collect = GroupCollector(encode, SamplingParams(4), size, RuleReward(config=CONFIG))
  return GuidedReplay(collect, config=CONFIG, **options)


@pytest.mark.parametrize(
  ("gold", "plain", "threshold", "hint"),
  [
    ({}, "2232 " + "1111 " * 15, 0.1, "category is 2, attribute is 3, relevance is 2"),
    ({}, "2232 " * 2 + "1111 " * 14, 0.1, None),
    ({}, "2332 " * 4 + "1111 " * 12, 0.1, "category is 2"),  # The mean is exactly 0.1.
    ({}, "2242 " + "1211 " * 15, 0.1, "attribute is 3, relevance is 2"),
    ({}, "1231 2442", 0.1, None),  # It has failed, but no dimension is weak.
    ({}, "1111", -0.1, None),
    ({"relevance": 3}, "1141", 0.1, "category is 3 or 4, relevance is 3"),
    ({"relevance": 1}, "x", 0.1, "relevance is 1"),  # The label says nothing of the dimensions.
  ],
)
def test_when_a_group_is_replayed_and_with_which_hint(gold, plain, threshold, hint):
  run = Scripted(plain, guided="x")  # Though that fails too, there is no second replay.
  replay(threshold=threshold)([example(**gold)], run)
  assert run.prompts == ["Q"] * 16 + [f"Q\n\nHint: {hint}."] * 16 * bool(hint)


@pytest.mark.parametrize("train_hinted", [False, True])
def test_guided_responses_replace_the_group_under_the_plain_prompt(train_hinted):
  asked = [example("A", relevance=1), example("B")]
  groups = replay(2, train_hinted=train_hinted)(asked, Scripted("1111"))
  assert [[e.score.total for e in group] for group in groups] == [[1, 1], [1, 0.6], [0, 0]]
  assert [group[0].set_aside for group in groups] == [False, False, True]
  assert [group[0].example for group in groups] == [*asked, asked[1]]
  for guided in groups[1]:
    assert (guided.context == (ord("B"),)) == guided.off_policy == (not train_hinted)
    assert guided.columns["sampler_logprob"].tolist() == [-1 if train_hinted else -7] * 4
  assert len({e.seed for group in groups for e in group}) == 6
  logged = rollout_metrics(groups, 0)
  assert logged["reward"] == pytest.approx(0.6 if train_hinted else 0.5)
  names = ["rate", "unguided_reward", "guided_reward", "guided_spread", "tokens_per_prompt"]
  assert [logged[f"replay/{name}"] for name in names] == pytest.approx([0.5, 0.5, 0.8, 0.2, 4])
  assert logged["completion_tokens"] == 24


def test_guided_responses_that_cite_the_hint_are_not_trained_on():
  def totals(guided):
    run = Scripted("1111", guided)
    run.tokenizer = types.SimpleNamespace(
      decode=lambda ids: response(bytes(ids).decode()).replace(": 4", ": 3\nAs the hint says.")
    )
    groups = replay(2)([example()], run)
    found = [([e.score.total for e in group], group[0].set_aside) for group in groups]
    return found, rollout_metrics(groups, 0)["replay/cites_hint"]

  assert totals("2222 2242") == ([([0.6], False), ([0, 0], True), ([1], True)], 0.5)
  assert totals("2242") == ([([0, 0], False), ([1, 1], True)], 1)


def test_a_replaced_group_is_not_taken_up_again_by_the_filters():
  collect = dynamic_sampling(difficulty_filter(replay(threshold=0.3)), rounds=1)
  groups = collect([example()], Scripted("2232 1111 1111 1111", guided="2232"))
  assert [group[0].set_aside for group in groups] == [True, True]


def test_a_chat_gets_its_hint_in_the_last_user_message():
  chat = [{"role": "system", "content": "S"}, {"role": "user", "content": "U"}]
  (hinted,) = with_some_hints([example(chat, relevance=1)], load_table(), 1.0, 0)
  assert hinted.prompt == [chat[0], {"role": "user", "content": "U\n\nHint: relevance is 1."}]
  shown = [e.prompt for e in with_some_hints([example()] * 400, load_table(), 0.25, 0)]
  assert len(set(shown)) == 1 + 7 and 270 < shown.count("Q") < 330


def test_balancing_undersamples_to_a_multiple_of_the_rarest_class():
  classes = {"a": list(range(10)), "b": [10, 11], "c": [12, 13, 14], "d": []}
  for ratio, sizes in {1: [2, 2, 2, 0], 2.5: [5, 2, 3, 0], 0: [10, 2, 3, 0]}.items():
    kept = selection.balanced(classes, ratio, seed=0)
    assert [len(set(kept[name]) & set(classes[name])) for name in classes] == sizes
  assert selection.balanced(classes, 1, seed=0) != selection.balanced(classes, 1, seed=1)


@pytest.mark.parametrize(
  ("keys", "message"),
  [
    ({"graded_rows.rules": "absent.csv"}, "there is no file absent.csv"),
    ({"graded_rows.columns": "categry=c"}, "Did you mean 'category'"),
    ({"rule_reward.weights": (1,)}, "for each of category, attribute"),
    ({"rule_reward.leak": 2.0}, "leak is 2.0, but must be from 0 to 1"),
    ({"data.row_function": ""}, "need data.row_function=graded_rows"),
    ({"rollout.collector": "difficulty_filter, guided_replay"}, "guided_replay must come first"),
    ({"taosr_agrl.offline_samples": 1}, "must be 0, or from 2 up"),
    ({"taosr_agrl.balance": 0.5}, "must be 0, or from 1 up"),
  ],
)
def test_bad_options_are_refused(keys, message, tmp_path):
  with pytest.raises(UserError, match=message):
    rl_lm.train(changed(rl_lm.load_config("taosr_agrl:tiny"), {"mesh.data": 1, **keys}), tmp_path)


class Grader:
  """An engine that solves prompts ending in `a` always, in `n` never, and in `m` now and then.

  With a hint it solves each half of the time. It says that its own tokens were certain.
  """

  def __init__(self, decoder, tokenizer, mesh):
    self._tokenizer = tokenizer

  def stream(self, params, requests, sampling):
    for place, request in enumerate(requests):
      prompt = self._tokenizer.decode(request.prompt)
      chance = 0.5 if "Hint" in prompt else {"a": 1, "n": 0, "m": 0.4}[prompt[-1]]
      right = np.random.default_rng(request.seed).random() < chance
      grade = prompt[0] if right else str(int(prompt[0]) % 4 + 1)
      tokens = np.array(self._tokenizer.encode(response(grade * 4)))
      zeros = np.zeros(len(tokens), np.float32)
      yield place, Completion(tokens, tokens > -1, 0 * tokens, zeros, zeros, None, False)


def test_a_whole_run_selects_learns_from_guided_responses_and_resumes(tmp_path, monkeypatch):
  kinds = {1: "mmmmnnaa", 2: "mna"}
  rows = [dict(prompt=f"{g} {i}{k}", label=g) for g in kinds for i, k in enumerate(kinds[g])]
  path = write_rows(tmp_path / "rows.jsonl", rows)
  keys = {
    "model": {"name": "scratch", "scratch": {"layers": 1, "width": 16, "heads": 2}},
    "data": {"train": path, "eval": path},
    "graded_rows.instruct": False,
    "taosr_agrl": {"offline_samples": 16, "keep_unsolved": True},
    "supervised.steps": 0,
    "rollout": {"prompts_per_step": 4, "group_size": 8, "max_new_tokens": 56},
    "rollout.generator": f"{__name__}:Grader",
    # The engine's log-probs are far from the policy's, so both would drop whatever they may judge.
    "trust_region.criterion": "sampled_max",
    "objective.correction": "truncated_importance",
    "truncated_importance": {"floor": 0.5, "outside": "zero"},
    "optimizer": {"learning_rate": 1e-2, "measure_spectrum_every": 0},
    "rl": {"steps": 2, "epochs": 2},
    "mesh.data": 1,
    "log.groups": 8,
  }
  config, seen = changed(CONFIG, keys), []

  def look(episodes, run):
    seen.extend(e for e in episodes if e.off_policy and not run.step)
    return {}

  monkeypatch.setattr(selection, "PART_SIZE", 4)
  results = rl_lm.train(config, whole := tmp_path / "whole", annotators=[look])
  kept = json.loads((whole / "selection/kept.json").read_text())
  assert kept["prompts"] == {"always solved": 3, "mixed": 5, "never solved": 3}
  assert kept["grades"] == {"1": {"filtered": 6, "kept": 2}, "2": {"filtered": 2, "kept": 2}}
  trained = {line["prompt"] for line in read_lines(whole / "samples.jsonl")}
  assert trained == {rows[place]["prompt"] for place in kept["places"]}
  assert seen
  for guided in seen:
    assert len(guided.context) <= len(guided.example.prompt) + 1
    for name in ("sampler_logprob", "reference_logprob"):
      assert guided.columns[name] == pytest.approx(guided.columns["old_logprob"], abs=1e-4)
  for line in read_lines(whole / "metrics.jsonl"):
    assert line["acceptance"] == 0 and line["grad_norm"] > 1e-3
  assert results["after"]["rule_adherence"] == 1
  (tested,) = json.loads((whole / "evaluations/test-2.json").read_text())["samples"].values()
  assert not any(group[0]["reward"] for group in tested if group[0]["prompt"].endswith("n"))

  def stop_after_one_part(self, requests, *others, stream=Run.stream):
    if list(broken.glob("selection/part-*")):
      raise KeyboardInterrupt
    return stream(self, requests, *others)

  broken, short = tmp_path / "broken", changed(config, {"rl.steps": 1})
  with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
    patch.setattr(Run, "stream", stop_after_one_part)
    rl_lm.train(short, broken)
  (part,) = broken.glob("selection/part-*")
  written = part.stat().st_mtime_ns
  rl_lm.train(short, broken)
  assert part.stat().st_mtime_ns == written and len(list(broken.glob("selection/part-*"))) == 3
  rl_lm.train(config, broken)
  for name in ("hf/model.safetensors", "samples.jsonl", "selection/kept.json"):
    assert (broken / name).read_bytes() == (whole / name).read_bytes()
  shutil.rmtree(broken / "selection")
  with pytest.raises(UserError, match="json is gone"):
    rl_lm.train(config, broken)

  strict = changed(config, {"taosr_agrl.keep_unsolved": False, "data.filter": "prompt=1 4n|1 6a"})
  with pytest.raises(UserError, match=r"kept 0 of 2 prompts \(1 \w+ solved, 1 not tried\)"):
    rl_lm.train(changed(strict, {"taosr_agrl.offline_prompts": 1}), tmp_path / "sampled")
  with pytest.raises(UserError, match=r"kept 0 of 2 prompts \(1 always solved, 1 never solved\)"):
    rl_lm.train(strict, tmp_path / "strict")
