"""Values are worked by hand, on three documents of which only the second is about servicing."""

import dataclasses
import math
import types

import pytest

from rl_lm.commands import resolve
from rl_lm.config import changed, load_config
from rl_lm.errors import UserError
from rl_lm.recipes.opqe.prompted import outside_writer
from rl_lm.recipes.opqe.responses import read_free, read_tagged
from rl_lm.recipes.opqe.reward import retrieval_figures, staircase
from rl_lm.retrieval.measures import Measure, evaluate
from rl_lm.rewards.judges import Failure, Reply
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.rollout.scoring import score_groups
from rl_lm.rollout.seeds import Stream
from rl_lm.sampling import SamplingParams
from rl_lm.tasks import generate, synonyms
from tests.helpers import needs_extra
from tests.retrieval.test_retrievers import TEXTS
from tests.rewards.episodes import group, totals

SECOND = 1 / math.log2(3)


@pytest.fixture
def corpus(tmp_path):
  needs_extra("bm25s")
  (path := tmp_path / "corpus.txt").write_text("\n".join(TEXTS))
  return path


@pytest.fixture
def reward_with(corpus):
  def make(name="opqe", form="free", **options):
    keys = {"retrieval": {"corpus": str(corpus), **options}, "reward.answer_format": form}
    return resolve.reward_of(changed(load_config(name), keys))

  return make


def responses(*texts, **fields):
  return group(*texts, prompt="car service", answer=None, fields=fields or {"relevant": [2]})


def test_measures(corpus):
  names = ("ndcg@10", "ndcg@3", "hit@1", "hit@3", "recall@3", "completeness@3", "completeness@4")
  measures = [Measure.named("key", name) for name in names]
  found = evaluate(list("abcd"), {"b": 1, "d": 1}, measures)
  assert list(found.values()) == pytest.approx([0.6509, 0.3869, 0, 1, 0.5, 0, 1], abs=1e-4)
  # Gains are linear, and the ideal order has the document that was not found.
  [graded] = evaluate(list("ab"), {"a": 1, "b": 3, "z": 2}, measures[:1]).values()
  assert graded == pytest.approx((1 + 3 * SECOND) / (3 + 2 * SECOND + 0.5))


def test_a_passage_joins_the_query_and_a_rewrite_replaces_it(reward_with):
  episodes = responses("automobile oil", "car car automobile oil", "", "motor")
  assert totals(reward_with()(episodes)) == pytest.approx([1, SECOND, 0, SECOND])
  assert totals(reward_with("query_rewriting")(episodes)) == pytest.approx([1, SECOND, 0, 1])


def test_figures_count_a_malformed_response_as_0_and_give_the_bare_querys(reward_with):
  episodes = responses("oil oil oil oil", "", "<think>", relevant=[1])
  scored = score_groups(reward_with(), [episodes])
  assert [e.score.outcome for e in scored[0]] == ["correct", "correct", "malformed"]
  assert retrieval_figures(scored, None) == pytest.approx(
    {
      "ndcg@10": (SECOND + 1) / 3,
      "recall@100": 2 / 3,
      "base_ndcg@10": 1,
      "base_recall@100": 1,
      "repeat_rate": 0.75 / 2,
    }
  )


@pytest.mark.parametrize(
  ("text", "free", "tagged", "with_think"),
  [
    ("<think>a</think>\n<answer> b </answer>\n", "b", "b", "b"),
    ("<answer>b</answer>", "b", "b", None),
    ("<answer></answer>", "", "", None),
    ("b", "b", None, None),
    ("a</think>b", "b", None, None),
    ("<think>a</think><answer>b", "b", None, None),
    ("<answer>a</answer><answer>b</answer>", "b", None, None),
    ("<answer><think>a</think>b</answer>", "b", None, None),
    ("<think>a<answer>b</answer>", None, None, None),
  ],
)
def test_formats(text, free, tagged, with_think):
  found = read_free(text, False), read_tagged(text, False), read_tagged(text, True)
  assert found == (free, tagged, with_think)


def test_thinking_is_not_searched_and_bad_tags_earn_nothing(reward_with):
  texts = "<think>automobile oil</think><answer>pie</answer>", "<answer>automobile oil</answer>"
  episodes = responses(*texts, "automobile oil")
  assert totals(reward_with(form="tags")(episodes)) == [0, 1, 0]
  assert totals(reward_with(form="tags", require_think=True)(episodes)) == [0, 0, 0]


def test_the_staircase_pays_more_for_a_miss_than_for_a_bad_format(reward_with):
  ranks = (1, 5, 6, 20, 21, 50, 51, 100, 101, 1000, 1001, 3000, 3001, None)
  assert list(map(staircase, ranks)) == [6, 6, 5, 5, 3, 3, 2, 2, 1.5, 1.5, 1.1, 1.1, -2.5, -2.5]
  reward = reward_with(measure="staircase", report="hit@1")
  # The first document has "engine", but not the word "gin".
  scores = reward(responses("motor", "", "<think>", answers=["gin", "Oil-Change"]))
  assert totals(scores) == [6, -2.5, -4]
  assert [score.parts["hit@1"] for score in scores] == [0, 0, 0]


def test_thinking_that_the_prompt_opened_must_end(reward_with):
  episodes = responses("automobile oil", "pie</think>automobile oil")
  assert totals(reward_with(require_think=True)(episodes)) == [0, 1]


@pytest.mark.parametrize("name", ["opqe", "query_rewriting"])
def test_the_papers_variant_asks_for_its_tags(name):
  config = load_config(f"{name}:paper")
  assert config.data.instruction.startswith(load_config(name).data.instruction)
  assert "<answer>" in config.data.instruction and config.reward.answer_format == "tags"


@pytest.mark.parametrize(
  "fields",
  [
    {"answers": '["gin", "oil"]'},
    {"answer": "['gin', 'oil']"},
    {"answer": "gin", "answers": ["oil"]},
  ],
)
def test_every_alias_of_an_answer_counts(reward_with, fields):
  assert totals(reward_with(measure="hit@5", report="hit@5")(responses("motor", **fields))) == [1]


def test_a_prompts_wording_is_not_searched(reward_with, corpus):
  episodes = group("", prompt="Oil this: pie", fields={"query": "pie", "relevant": [2]})
  assert totals(reward_with()(episodes)) == [0]
  keys = {"data.prompt_field": "Oil this: {topic}", "retrieval.corpus": str(corpus)}
  with pytest.raises(UserError, match=r"retrieval\.query_field"):
    resolve.reward_of(changed(load_config("opqe"), keys)).check_examples([responses("")[0].example])


def no_vectors(texts):
  return []


def by_words(queries, k):
  return [query.split()[:k] for query in queries]


def scores_not_ids(queries, k):
  return [[0.5] for _ in queries]


def test_a_ranker_of_ones_own_needs_no_corpus(reward_with):
  episodes = responses("7 x x 2", "2", relevant="2", query_id=7)
  options = dict(corpus="", ranker=f"{__name__}:by_words")
  reward = reward_with("query_rewriting", **options)
  reward.check_examples([episodes[0].example])
  assert totals(reward(episodes)) == [0.5, 1]
  skipping = reward_with("query_rewriting", skip_own_id=True, **options)
  assert totals(skipping(episodes)) == pytest.approx([SECOND, 1])
  assert "list of ids" in reward_with(ranker=f"{__name__}:scores_not_ids")(episodes)[0].error


def test_each_row_is_searched_in_its_own_corpus(reward_with, corpus, tmp_path):
  (other := tmp_path / "other.txt").write_text("pie\ncar")
  first, second = (responses("", relevant=[2], corpus=str(path))[0] for path in (corpus, other))
  second = dataclasses.replace(second, example=dataclasses.replace(second.example, id="rows:2"))
  for default in ("", str(corpus)):
    assert totals(reward_with(corpus=default)([first, second, first])) == [0, 1, 0]


@pytest.mark.parametrize(
  ("options", "fields", "message"),
  [
    ({"measure": "ndcg"}, {}, "retrieval.measure: 'ndcg' is not a measure"),
    ({"query_field": "topic"}, {}, "no text in 'topic'"),
    ({"retriever": f"{__name__}:no_vectors"}, {}, "retrieval.retriever must return a vector"),
    ({"ranker": "a:b", "retriever": "c"}, {}, "Set only one"),
    ({"corpus": ""}, {}, "Set retrieval.corpus"),
    ({}, {"relevant": []}, "rows:1 has nothing to find"),
    ({}, {"relevant": ["d9"]}, "lacks 1 of 1 relevant documents, such as 'd9'"),
    ({}, {"answer": "oil"}, "retrieval.measure=staircase"),
  ],
)
def test_mistakes_show_before_training(reward_with, options, fields, message):
  with pytest.raises(UserError, match=message):
    reward_with(**options).check_examples([responses("", **fields)[0].example])


def test_a_changed_corpus_changes_what_a_resume_must_match(reward_with, corpus):
  def inputs():
    (reward := reward_with()).check_examples([responses("")[0].example])
    return reward.functions[0].resume_inputs()

  before = inputs()
  assert inputs() == before
  corpus.write_text("\n".join(TEXTS).replace("pie", "jam"))
  assert inputs() != before


class Rater:
  def probabilities(self, prompts, verdicts): ...


class Writer:
  def generate(self, prompts, **options):
    asked = "car service\n\nWrite a short passage that answers this query."
    assert prompts == [[{"role": "user", "content": asked}]] * 3
    return [Reply("automobile oil"), Failure("no answer"), Reply("motor")]


def test_another_model_may_write_and_its_failure_is_no_score(reward_with):
  config = changed(load_config("opqe"), {"writer.factory": f"{__name__}:Writer"})
  with pytest.raises(UserError, match="outside_writer"):
    resolve.reward_of(config)
  encode = PromptEncoder(None, instruction=config.data.instruction)
  inner = GroupCollector(encode, SamplingParams(8), 3, reward_with(), stream=Stream.EVALUATION)
  run = types.SimpleNamespace(
    seed=0, step=0, score=lambda reward, groups, _: score_groups(reward, groups)
  )
  rates_only = changed(config, {"writer.factory": f"{__name__}:Rater"})
  with pytest.raises(UserError, match="`writer` needs the method `generate`"):
    outside_writer(inner, config=rates_only)
  [episodes] = outside_writer(inner, config=config)([responses("")[0].example], run)
  assert [e.score.total for e in episodes] == pytest.approx([1, None, SECOND])
  assert "no answer" in episodes[1].score.error


def test_a_synonym_query_is_judged_by_its_meaning():
  meanings = {synonym: word for word, synonym in synonyms.SYNONYMS.items()}
  documents, seen = synonyms.documents(), {"train": set(), "test": set()}
  for split, needs in seen.items():
    for example in generate("synonyms", split, 100):
      needs.add(need := frozenset(meanings.get(word, word) for word in example.prompt.split()))
      holders = [name for name, text in documents.items() if need <= set(text.split())]
      assert example.fields["relevant"] == holders
      assert example.answer in map(documents.get, holders)
  assert seen["train"].isdisjoint(seen["test"])
