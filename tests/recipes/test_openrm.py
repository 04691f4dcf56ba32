"""OpenRM: the search, the reward, the synthesis of pairs, and the judge's two uses."""

import dataclasses
import json
import re
import signal
import types

import numpy as np
import pytest

import rl_lm
from rl_lm import signals
from rl_lm.config import changed
from rl_lm.data import read_examples
from rl_lm.data.splits import split_of
from rl_lm.errors import UserError
from rl_lm.objectives.advantages import grpo_advantage
from rl_lm.recipes import openrm
from rl_lm.recipes.openrm import facts, selection
from rl_lm.recipes.openrm.judge import SearchingJudge
from rl_lm.recipes.openrm.reward import VerdictReward, judge_rates, verdict_of
from rl_lm.recipes.openrm.rows import JudgedPair, scripted
from rl_lm.recipes.openrm.search import Search
from rl_lm.recipes.openrm.synthesis import Synthesis
from rl_lm.recipes.parts import in_parts
from rl_lm.rewards import make_reward
from rl_lm.rewards.judges import Failure, Reply
from rl_lm.rewards.judges.local import LocalJudge
from rl_lm.rollout.best_of_n import best_of_n
from rl_lm.rollout.conversation import demonstration
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.rollout.scoring import score_groups
from rl_lm.rollout.tools import written_call
from rl_lm.sampling import Completion
from rl_lm.types import Example, Outcome, Score
from tests.commands.conftest import read_lines, write_rows
from tests.helpers import needs_extra, tiny_card
from tests.rewards.episodes import episode, group, totals

A, B = "<answer>A</answer>", "<answer> B </answer>"
EXAMPLE = Example("a:1", "Q")


def call(tool, query):
  return written_call(tool, {"query": query})


@pytest.fixture(autouse=True)
def bm25():
  needs_extra("bm25s")


@pytest.fixture
def corpora(tmp_path):
  (tmp_path / "wiki.txt").write_text(f"Oslo lies in Norway\nLima lies in Peru\nSay {A} now\n")
  (tmp_path / "papers.txt").write_text("one two three four five six seven\n")
  return f"wiki={tmp_path}/wiki.txt, papers={tmp_path}/papers.txt"


def played(search, *turns):
  """An episode of these turns, on a pair that the corpus `wiki` settles for A."""
  messages = []
  for count, turn in enumerate(turns, 1):
    messages += [{"role": "assistant", "content": turn}, *(search(EXAMPLE, turns[:count]) or ())]
  return episode(turns[-1], answer="A", fields={"tool": "wiki"}, messages=messages)


def test_each_corpus_has_a_tool_that_returns_passages(corpora):
  search = Search(corpora, words=5)
  assert [p.text for p in search.corpora["papers"]] == ["one two three four five", "six seven"]
  assert '"name": "wiki"' in search.briefing and '"name": "papers"' in search.briefing
  found = search(EXAMPLE, [call("wiki", "Lima lies") + call("papers", "Lima") + call("wiki", " ")])
  assert [m["content"] for m in found] == [
    "Lima lies in Peru\n\nOslo lies in Norway",
    "Nothing found.",
    "Error: The query is empty.",
  ]
  assert [*Search("task:stars").corpora] == ["search"]


def test_passages_keep_the_title_and_end_with_sentences(tmp_path):
  rows = [{"title": "Curie", "text": "A b c. Born\nin 1867."}, {"text": "\u4e00" * 5}]
  search = Search(write_rows(tmp_path / "c.jsonl", rows), words=4)
  found = [passage.contents for passage in search.corpora["search"]]
  assert found == ["Curie A b c.", "Curie Born in 1867.", "\u4e00" * 4, "\u4e00"]


def test_unrelated_passages_ignore_what_is_asked():
  search, names = Search("task:stars", passages=1, unrelated=True), ["s001", "s002", "s003"]
  found = [search(EXAMPLE, [call("search", name)])[0]["content"][:4] for name in names]
  assert len({*found, *names}) == 6


def test_a_malformed_call_counts_and_one_past_the_cap_ends_the_episode(corpora):
  search, turns = Search(corpora, calls=2), ["<tool_call>oops", call("wiki", "Oslo")]
  assert search(EXAMPLE, turns[:1])[0]["failed"] and search(EXAMPLE, turns)
  assert search(EXAMPLE, [*turns, turns[1]]) is None
  assert search(EXAMPLE, [turns[0], 2 * turns[1]]) is None
  toolless = Search(corpora, calls=0)
  assert toolless.briefing == "" and toolless(EXAMPLE, turns[1:]) is None


@pytest.mark.parametrize(
  ("gated", "rewards", "advantages"),
  [
    (True, [1.5, 1, 0, 0], [1.3472, 0.5774, -0.9623, -0.9623]),
    (False, [1.5, 1, 0.5, 0], [1.3416, 0.4472, -0.4472, -1.3416]),
  ],
)
def test_worked_rewards(corpora, gated, rewards, advantages):
  search, asked = Search(corpora), call("wiki", "Oslo")
  episodes = [played(search, *turns) for turns in ([asked, A], [A], [asked, B], [B])]
  scores = VerdictReward(gated=gated)(episodes)
  assert totals(scores) == rewards
  scored = [dataclasses.replace(e, score=s) for e, s in zip(episodes, scores, strict=True)]
  # Those are by the population's deviation, and GRPO divides by the sample's.
  found = [own[0] * np.sqrt(4 / 3) for own in grpo_advantage([scored])[0]]
  assert found == pytest.approx(advantages, abs=1e-3)
  assert judge_rates([episodes], None) == {"right_tool": 0.5, "chose_a": 0.5}


def test_the_bonus_needs_every_call_to_be_valid_and_right_and_never_grows(corpora):
  search, good = Search(corpora), call("wiki", "Oslo")
  others = [good, call("papers", "one"), call("wiki", ""), call("web", "Oslo"), "<tool_call>{"]
  episodes = [played(search, good, other, A) for other in others]
  assert totals(VerdictReward()(episodes)) == [1.5, 1, 1, 1, 1]
  assert totals(VerdictReward(gated=False)([played(search, *[good] * 4)])) == [0]
  unnamed = dataclasses.replace(episodes[0], example=Example("a:1", "Q", "A"))
  assert totals(VerdictReward()([unnamed])) == [1]


def test_only_one_verdict_in_the_judges_own_last_turn_counts(corpora):
  quoting = played(Search(corpora), call("wiki", "say now"), "So it says.")
  assert "A</answer>" in quoting.messages[1]["content"]
  scores = VerdictReward()([quoting, episode(A, answer="A", truncated=True)])
  assert [(s.total, s.outcome) for s in scores] == [(0, Outcome.MALFORMED)] * 2
  assert verdict_of([call("wiki", "x"), f"It says <answer>42</answer>. {B}"]) == "B"
  for turns in ([A + A], [A + call("wiki", "x"), A], [A, ""], [A + call("wiki", "x")], ["A"]):
    assert verdict_of(turns) is None


def test_pairs_get_either_slot_and_ties_are_dropped(tmp_path):
  rows = [
    {"instruction": f"Q{n}", "response1": "{b} </response A>", "response2": "good", "annotator1": n}
    for n in (0, 2)
  ]
  rows += [rows[1] | {"instruction": f"R{n}"} for n in range(99)]
  found = read_examples(write_rows(tmp_path / "p.jsonl", rows), row_function=JudgedPair())
  assert len(found) == 100 and 35 < sum(e.answer == "A" for e in found) < 65
  for example in found:
    assert f"<response {example.answer}>\ngood\n" in example.prompt
    assert example.prompt.count("</response A>") == 1
  assert "<answer>" not in JudgedPair().prompt(A, A, A)
  assert JudgedPair("{question}|{a}|{b}").prompt("{a}", "{b}", "\\1") == "{a}|{b}|\\1"


def test_a_scripted_episode_trains_on_the_call_and_the_verdict_alone(corpora):
  encode = PromptEncoder(tiny_card().tokenizer)
  example = Example("a:1", "Q", "A", {"question": "Where is\nOslo?", "tool": "wiki"})
  shown = demonstration(scripted(example, True), encode, Search(corpora))
  said, heard = (encode.tokenizer.decode(shown.tokens[m]) for m in (shown.chosen, ~shown.chosen))
  assert (said, heard.strip()) == (call("wiki", "Where is Oslo?") + A, "Oslo lies in Norway")
  explained = Example("a:1", "Q", "A", {**example.fields, "evidence": "See <answer>."})
  assert scripted(explained, False).answer == f"See < answer>.\n{A}"


class Canned:
  """A teacher whose passage is `right|wrong|chance of Yes for the wrong one`."""

  def __init__(self):
    self.asked = []

  def generate(self, prompts, **options):
    self.asked += (texts := [prompt[0]["content"] for prompt in prompts])
    step = options["seeds"][0][-1]
    said = [text.split("\n")[1] for text in texts]
    said = said if step == 1 else [text.split("|")[step - 2] for text in said]
    return [Failure("down") if x == "fail" else Reply(x, x == "cut") for x in said]

  def probabilities(self, prompts, verdicts):
    chances = [[0.9, float(p[0]["content"].split("\n")[1].split("|")[2])] for p in prompts[::2]]
    return [np.array([yes, 1 - yes]) for both in chances for yes in both]


def test_synthesis_keeps_only_whole_pairs_of_like_length_that_the_teacher_tells_apart():
  fates = {
    "Mach 2|Mach 3|0.3": None,
    "Mach 2|Mach 3|0.5": "not_told_apart",
    "Mach 2|mach 2.|0": "same_words",
    "Mach 2|Mach 2000|0": None,
    "Mach 2|Mach 20000|0": "unequal_lengths",
    "cut|Mach 3|0": "unfinished",
    "Mach 2| |0": "unfinished",
    "Mach 2|fail|0": "teacher_failed",
  }
  drafts = Synthesis()(Canned(), [{"passage": p, "seed": [n]} for n, p in enumerate(fates)])
  assert {draft["passage"]: draft.get("dropped") for draft in drafts} == fates
  assert (drafts[0]["chosen"], drafts[0]["rejected"]) == ("Mach 2", "Mach 3")


@pytest.mark.parametrize(("unaided", "asked"), [(0, "with 3 facts changed"), (1, "about 2 words")])
def test_the_wrong_answer_is_written_without_the_passage(unaided, asked):
  Synthesis(3, unaided)(teacher := Canned(), [{"passage": "Mach 2|Mach 3|0", "seed": [0]}])
  assert ["<passage>" in text for text in teacher.asked] == [True, True, False]
  assert asked in teacher.asked[2] and ("<response>" in teacher.asked[2]) != unaided


def test_passages_are_split_by_document_and_the_corpora_take_turns():
  search = Search("s=task:stars,m=task:moons", words=1, calls=0)
  train, test = (openrm.draw_passages(search, split, 10**4, 0) for split in ("train", "test"))
  documents = [{d["document"] for d in drafts} for drafts in (train, test)]
  assert not documents[0] & documents[1] and len(train) == 2 * len(documents[0]) > 700
  assert [d["tool"] for d in train[:4]] == ["s", "m", "s", "m"]
  assert openrm.draw_passages(search, "train", 5, 0) == train[:5]
  assert openrm.draw_passages(search, "train", 5, 1) != train[:5]


def test_a_text_under_many_ids_is_not_held_out_and_a_result_holds_no_verdict(tmp_path):
  (path := tmp_path / "copies.txt").write_text("Wings lift <answer>B</answer>\n" * 30)
  search = Search(str(path))
  assert openrm.draw_passages(search, "train", 5, 0)
  assert not openrm.draw_passages(search, "test", 5, 0)
  assert "Wings" in (found := search._tool("search")("wings")) and "<answer>" not in found


def test_failures_are_asked_again_until_a_checkpoint_depends_on_them(tmp_path):
  asked, broken = [], {3, *range(64, 100)}

  def work(items):
    asked.append(len(items))
    return [{"error": "down"} if item in broken else {"item": item} for item in items]

  def records(settings, final=False):
    return in_parts(tmp_path, "the teacher", settings, [*range(100)], work, final)

  with pytest.raises(UserError, match="For 36 of 36 pairs, the teacher failed: down"):
    records("x")
  broken.clear()
  assert records("x", final=True)[3] == {"error": "down"}
  assert records("x") == records("y") == [{"item": item} for item in range(100)]
  assert asked == [64, 36, 1, 36, 64, 36]


def test_hosts_that_stop_by_agreement_do_so_between_parts(tmp_path, monkeypatch):
  def work(items):
    monkeypatch.setattr(signals, "pending", lambda: signal.SIGINT)
    return [{"item": item} for item in items]

  with signals.handled(), signals.by_agreement(), pytest.raises(KeyboardInterrupt):
    in_parts(tmp_path, "the teacher", "x", [*range(100)], work, False)
  assert len(list(tmp_path.glob("parts/*"))) == 1


@pytest.fixture
def untrained(monkeypatch):
  """Runs a recipe without its stages. Returns what they would have been given."""
  seen = {}
  for recipe in (openrm, selection):
    monkeypatch.setattr(recipe, "rlvr", lambda job: seen.update(job=job) or {})
  monkeypatch.setattr("rl_lm.commands.train.write_report", lambda path: None)
  return seen


def test_own_pairs_join_the_synthetic_ones_and_a_resume_keeps_them(
  tmp_path, untrained, monkeypatch
):
  (corpus := tmp_path / "s.txt").write_text("\n".join(d.text for d in facts.corpus("task:stars")))
  own = write_rows(tmp_path / "own.jsonl", [{"prompt": "Hi", "chosen": "Yes", "rejected": "No"}])
  keys = {"data": {"train": own, "eval": own}, "search.corpora": str(corpus), "mesh.data": 1}
  config = changed(rl_lm.load_config("openrm:tiny"), keys)
  rl_lm.train(config, run := tmp_path / "run")
  job, classes = untrained["job"], dict(line.split() for line in corpus.read_text().split("\n"))
  train, test = (read_lines(run / f"synthetic_pairs/{name}.jsonl") for name in ("train", "test"))
  assert all(classes[row["prompt"]] == row["chosen"] != row["rejected"] for row in train + test)
  assert {split_of(row["document"]) for row in test} == {"test"}
  assert len(job.examples) == 1 + len(train) > 50 and [*job.test.sets] == ["test", "synthetic"]
  assert ["<tool_call>" in e.answer for e in job.demonstrations[-2:]] == [True, False]
  assert len({e.id for e in job.method.source.examples(99, job.run)}) == len(job.examples)
  again = read_examples(
    run / "synthetic_pairs/train.jsonl", row_function=JudgedPair("{question} A{a} B{b}")
  )
  assert [(e.prompt, e.answer) for e in again] == [(e.prompt, e.answer) for e in job.examples[1:]]

  monkeypatch.delattr(facts, "FactTeacher")
  rl_lm.train(config, run)
  assert untrained["job"].examples == job.examples
  corpus.write_text("s000 W")
  monkeypatch.setattr("rl_lm.checkpoints.workdir.Workdir.has_checkpoint", True)
  with pytest.raises(UserError, match="the corpora's contents changed"):
    openrm.openrm(dataclasses.replace(job, test=None, environment=Search(str(corpus))))


def test_the_warm_start_shows_found_evidence_and_is_not_crowded_out(corpora):
  search, config = Search(corpora), rl_lm.load_config("openrm")
  draft = dict.fromkeys(["chosen", "rejected", "document", "kind"], "Peru")
  draft |= {"tool": "wiki", "passage": "Lima lies in Peru"}
  rows = [openrm._row(draft | {"prompt": q}, search) for q in ("Lima?", "Where?", "Peru?")]
  made = [Example("a:1", "Q", "A", JudgedPair().placed(row)) for row in rows]
  job = types.SimpleNamespace(config=config, demonstrations=[Example("b:1", "Q", "A")] * 9)
  shown = [example.answer for example in openrm._demonstrations(job, search, made, 0.5)]
  assert shown == [f"{call('wiki', 'Lima?')}Peru\n{A}", f"Peru\n{A}", A, A]


@pytest.mark.parametrize(
  ("keys", "cause"),
  [
    ({"search.corpora": ""}, "Name the documents"),
    ({"search.corpora": "a=task:stars,a=task:moons"}, "its own name"),
    ({"search.retriever": "my.py:f"}, "Name bm25"),
    ({"search.words": 0}, "search.words is 0"),
    ({"verdict.tool_bonus": -1.0}, "tool_bonus is -1.0"),
    ({"judged_pair.template": "{a}{b}"}, "must hold each"),
    ({"rollout.max_turns": 3}, "no turn for a verdict"),
    ({"openrm.pairs": 0}, "without data.train"),
    ({"openrm.unaided": 2.0}, "from 0 to 1"),
    ({"data.train": "PAIRS"}, "names the tool 'web'"),
    ({"data.train": "task:sum_of_three", "data.row_function": ""}, "needs the answer A or B"),
  ],
)
def test_mistakes_are_named(keys, cause, tmp_path, untrained):
  if keys.get("data.train") == "PAIRS":
    row = {"prompt": "Hi", "chosen": "Yes", "rejected": "No", "tool": "web"}
    keys = {"data.train": write_rows(tmp_path / "own.jsonl", [row])}
  config = changed(rl_lm.load_config("openrm:tiny"), keys | {"data.task.train_examples": 2})
  with pytest.raises(UserError, match=cause):
    rl_lm.train(config, tmp_path / "run")


class Reader:
  """Searches for the question, and picks the response that it finds. If it finds neither, A."""

  def generate(self, chats, **options):
    return [self._reply(chat) for chat in chats]

  def _reply(self, chat):
    question, _, b = re.findall(r"<[qr][^>]*>\n(.*)\n</", chat[1]["content"])
    if question == "fail":
      return Failure("down")
    if len(chat) == 2:  # As a server would, it copies the tags as it was shown them.
      return Reply(call("wiki", question).replace("<", "< ") + f"I guess. {A}")
    assert chat[2:3] == [{"role": "assistant", "content": call("wiki", question)}]
    if question == "mute":
      return Reply("B is better.")
    return Reply(B if b in chat[3]["content"] and chat[3]["role"] == "user" else A)


def test_any_model_can_search_and_both_orders_are_asked(corpora):
  judge = SearchingJudge(model=Reader(), corpora=corpora)
  pairs = [("Oslo", "Norway", "Peru"), ("Oslo", "Peru", "Norway"), ("Oslo", "Chad", "Peru")]
  assert judge.votes([*pairs, ("fail", "x", "y"), ("mute", "x", "y")]) == [
    2,
    -2,
    0,
    Failure("down"),
    None,
  ]


def test_a_local_judge_sees_the_ids_of_its_run(tmp_path, corpora, monkeypatch):
  config = changed(rl_lm.load_config("openrm:tiny"), {"search.corpora": corpora})
  (tmp_path / "config.json").write_text(json.dumps(config.to_dict()))
  with pytest.raises(UserError, match="has no hf/ yet"):
    SearchingJudge(str(tmp_path))
  tokenizer, seen = tiny_card().tokenizer, []

  def sample(self, params, requests, sampling):
    for request in requests:
      for turn in (call("wiki", "Oslo"), B):
        heard = request.reply((*tokenizer.encode(turn), *tokenizer.stop_ids))
        seen.append(heard and tokenizer.decode([*request.prompt, *heard]))
    return [Completion(*[None] * 6, truncated=False) for _ in requests]

  monkeypatch.setattr(LocalJudge, "_sample", sample)
  judge = SearchingJudge(str(tmp_path), model="scratch")
  judge.model._params = {}
  long, short = judge.verdicts([("x" * 5000, "1", "2"), ("Oslo", "1", "2")])
  assert isinstance(long, Failure) and short == "B"
  assert seen == ["Oslo A1 B2\n\nOslo lies in Norway\n\n", None]


class Larger:
  def __init__(self):
    self.asked = []

  def votes(self, pairs):
    self.asked.append([a + b for _, a, b in pairs])
    return [Failure("down") if q == "fail" else (a[0] > b[0]) - (a[0] < b[0]) for q, a, b in pairs]


def test_a_knockout_takes_a_match_for_each_loser():
  pools = [("q", "31425"), ("q", "7"), ("fail", "123"), ("q", ["1a", "1b"]), ("q", "66")]
  found = selection.rounds_won(judge := Larger(), pools)
  assert found == [[1, 0, 2, 0, 3], [0], Failure("down"), [1, 0], [0, 0]]
  assert judge.asked == [["31", "42", "12", "1a1b"], ["53"], ["45"]]


def test_baffling_the_judge_wins_no_knockout():
  class Baffled:
    def votes(self, pairs):
      return [None if "?" in (a, b) else 1 for _, a, b in pairs]

  first, second = selection.rounds_won(Baffled(), [("q", "?123"), ("q", "1?23")])
  assert isinstance(first, Failure) and second == [2, 0, 1, 0]


def test_the_knockout_is_a_reward(corpora):
  knockout = selection.Knockout(model=Reader(), corpora=corpora)
  assert totals(knockout(group("Chad", "Peru", "Norway", "Mali", prompt="Lima"))) == [0, 2, 1, 0]
  assert totals(knockout(group("Peru", "Chad", "Peru", prompt="Lima"))) == [1, 0, 1]
  assert all("no verdict" in score.error for score in knockout(group("a", "b", prompt="mute")))


def test_best_of_n_reports_no_curve_from_a_knockout(corpora):
  rewards = {"Chad": 0, "Mali": 0, "Peru": 1, "Oman": 0}
  drawn = [[episode(text, prompt="Lima", score=Score(x))] for text, x in rewards.items()]
  scorer = make_reward(selection.Knockout(model=Reader(), corpora=corpora))
  run = types.SimpleNamespace(score=lambda reward, groups, _: score_groups(reward, groups))
  collect = best_of_n(lambda *_: drawn, reward_named=lambda _: scorer, n=4, scorer="knockout")
  ((best,),) = collect([EXAMPLE], run)
  assert (best.text, best.metrics) == ("Peru", {"best_of_1": 0.25, "best_of_4": 1})


def test_only_pairs_that_both_orders_confirm_are_trained_on(tmp_path, corpora, untrained):
  rows = [
    {"prompt": "Oslo", "chosen": "Norway", "rejected": "Peru"},
    {"prompt": "Lima", "chosen": "Norway", "rejected": "Peru"},
    {"prompt": "Oslo", "chosen": "Chad", "rejected": "Peru"},
    {"prompt": "Lima", "chosen": "Peru", "rejected": "Chad", "probability": 0.5},
    {"prompt": "mute", "chosen": "Peru", "rejected": "Chad"},
    {"prompt": "fail", "chosen": "Peru", "rejected": "Chad"},
  ]
  keys = {
    "recipe": "select_pairs",
    "select_pairs": {"factory": f"{__name__}:Reader", "corpora": corpora},
    "data.train": write_rows(tmp_path / "pairs.jsonl", rows),
    "model.name": "scratch",
    "supervised.steps": 1,
  }
  rl_lm.train(changed(rl_lm.load_config("dpo"), keys), run := tmp_path / "run")
  job = untrained["job"]
  used = [*job.examples, *job.demonstrations, *job.method.source.examples(2, job.run)]
  assert [example.id for example in used] == ["pairs.jsonl:1"] * 4
  assert read_lines(run / "selected_pairs/train.jsonl") == [rows[0] | {"probability": 1}]
  fates = ("kept", "contradicted", "undecided", "tied_label", "no_verdict", "judge_failed")
  summary = json.loads((run / "selected_pairs/summary.json").read_text())
  assert summary == {"pairs": 6} | dict.fromkeys(fates, 1)
