"""ProMed's formulas against worked values, and its parts with scripted models."""

import dataclasses
import itertools
import json
import math
import types

import numpy as np
import pytest

import rl_lm
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.commands import datasets
from rl_lm.config import changed
from rl_lm.data.rows import OddRow
from rl_lm.errors import UserError
from rl_lm.recipes.promed import scripted
from rl_lm.recipes.promed.cases import Case, PatientCases
from rl_lm.recipes.promed.checking import SimilarityCheck
from rl_lm.recipes.promed.demonstrations import with_searched_dialogues
from rl_lm.recipes.promed.dialogue import Dialogue
from rl_lm.recipes.promed.knowledge import FactTracker
from rl_lm.recipes.promed.patient import Consultation
from rl_lm.recipes.promed.reward import InformationGain, token_baseline
from rl_lm.recipes.promed.search import Search, SearchOptions
from rl_lm.recipes.promed.shapley import exact_shapley, sampled_shapley, softmax_weights
from rl_lm.recipes.promed.tree import Node, grow
from rl_lm.recipes.promed.weights import WEIGHTS, WeighFacts
from rl_lm.rewards import make_reward
from rl_lm.rewards.judges import Failure, Reply
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.conversation import Budget, demonstration
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.sampling import SamplingParams
from rl_lm.types import Episode, Example, Outcome
from tests.rollout.test_conversation import Scripted, chat_tokenizer

CHANCES = {(): 0.25, (1,): 0.25, (2,): 0.25, (0, 1, 2): 1.0}
# The complaint #1 is decided by b and c.
ROW = {
  "facts": ["007", "a+", "b-", "c+", "d-"],
  "question": "#1",
  "options": {"A": "++", "B": "+-", "C": "-+", "D": "--"},
  "answer": "C",
}


def configured(**changes):
  return changed(rl_lm.load_config("promed:tiny"), changes)


def case(weights=None, **changes):
  row = PatientCases()(ROW | changes) | ({WEIGHTS: weights} if weights else {})
  return Example("a:1", row["prompt"], row["answer"], row)


def worth(subsets):
  """Three facts that matter, and any others that do not."""
  return [math.log(CHANCES.get(tuple(i for i in s if i < 3), 0.5)) for s in subsets]


def consult(turns, example, config=None, limit=400):
  config, tokenizer = config or configured(), chat_tokenizer()
  sampling, budget = SamplingParams(limit, stop_ids=tokenizer.stop_ids), Budget(max_turns=4)
  patient = Consultation(config=config)
  collect = GroupCollector(PromptEncoder(tokenizer), sampling, 1, None, patient, budget=budget)
  return collect([example], Scripted(tokenizer, turns))[0][0]


def scored(episodes, **options):
  reward = make_reward(InformationGain(config=configured(), **options))
  return [dataclasses.replace(e, score=s) for e, s in zip(episodes, reward(episodes), strict=True)]


def turn_rewards(episode):
  rewards = episode.score.total + episode.score.per_token
  own = [rewards[episode.chosen & (episode.turns == t)] for t in range(episode.turns[-1] + 1)]
  assert all(np.ptp(x) == 0 for x in own)
  return [x[0] for x in own]


def test_exact_shapley_values_and_their_weights():
  values = exact_shapley(3, worth)
  assert values == pytest.approx([0.6931, 0.3466, 0.3466], abs=1e-4)
  assert softmax_weights(values, 2) == pytest.approx([0.3729, 0.3136, 0.3136], abs=1e-4)
  assert softmax_weights(values, 1) == pytest.approx([0.4142, 0.2929, 0.2929], abs=1e-4)
  assert exact_shapley(4, worth) == pytest.approx([*values, 0])


def test_exact_shapley_values_are_the_mean_over_all_orderings():
  table = np.random.default_rng(0).normal(size=32)

  def v(subset):
    return table[sum(2**i for i in subset)]

  gains = [
    [v(order[: order.index(i) + 1]) - v(order[: order.index(i)]) for i in range(5)]
    for order in itertools.permutations(range(5))
  ]
  assert exact_shapley(5, lambda sets: list(map(v, sets))) == pytest.approx(np.mean(gains, 0))


def test_sampled_shapley_values_converge_and_value_no_set_twice():
  asked = []
  values = sampled_shapley(
    4, lambda sets: asked.extend(sets) or worth(sets), np.random.default_rng(0), 3, 1000, 0
  )
  assert values == pytest.approx([0.6931, 0.3466, 0.3466, 0], abs=0.04)
  assert values.sum() == pytest.approx(math.log(4)) and len(asked) == len(set(asked)) == 16


def test_sampling_stops_once_the_means_are_still_but_not_before_the_fewest_orderings():
  orders = iter([[0, 1, 2], [0, 2, 1], [0, 1, 2], [2, 1, 0], [0, 1, 2]])
  random = types.SimpleNamespace(permutation=lambda count: np.array(next(orders)))
  # In units of ln 2 the gains are (1, 0, 1), (1, 1, 0), (1, 0, 1): the means move by 1/3, then 1/9.
  values = sampled_shapley(3, worth, random, 3, 50, tolerance=0.4 * math.log(2))
  assert values / math.log(2) == pytest.approx([1, 1 / 3, 2 / 3])
  assert len(list(orders)) == 2


def test_the_worked_group_gets_its_token_rewards_and_advantages():
  example = case([0.3729, 0.31357, 0.31353], facts=["a+", "b-", "c+"])

  def episode(texts, turns, chosen):
    roles = itertools.cycle(["assistant", "user"])
    messages = [{"role": next(roles), "content": text} for text in texts]
    arrays = np.zeros(len(turns), np.int32), np.array(chosen, bool), np.array(turns)
    return Episode(example, (1,), *arrays, texts[-1], messages=messages)

  asking = episode(["?b", "b-", "?z", "0", "!C"], [0, 0, 0, 1, 1, 1, 2], [1, 1, 0, 1, 1, 0, 1])
  group = scored([asking, episode(["!A"], [0], [1])])
  assert turn_rewards(group[0]) == pytest.approx([1.9407, 1, 4], abs=1e-4)
  assert [e.score.total for e in group] == pytest.approx([4 + 1 + 2 * 0.68647, 1 + 2 * 0.3729])
  ((first, second),) = token_baseline([group])
  assert first == pytest.approx([0.1271, 0.1271, 0, -0.8136, -0.8136, 0, 2.1864], abs=1e-4)
  assert second == pytest.approx([-0.8136], abs=1e-4)
  assert not np.any(token_baseline([[group[1]] * 3]))


@pytest.mark.parametrize("summary_tokens", [0, 64])
@pytest.mark.parametrize(
  ("turns", "rewards", "outcome"),
  [
    (["?b", "?b", "?c", "!C"], [1.9, 1, 2.2, 4], Outcome.CORRECT),
    (["so ?b", "c", "hm !A"], [1.1, 0.8, 0.5], Outcome.WRONG),
    (["?b-", "?a", "?d", "?c"], [1, 1.2, 1.3, 1], Outcome.MALFORMED),
    (["!A or C"], [1], Outcome.MALFORMED),
  ],
  ids=["a repeat gains nothing", "form", "nor a guess or an unanswered question", "two letters"],
)
def test_each_turn_of_a_rollout_gets_its_own_reward(turns, rewards, outcome, summary_tokens):
  example = case([0.05, 0.1, 0.3, 0.4, 0.15])
  (episode,) = scored([consult(turns, example)], summary_tokens=summary_tokens)
  assert turn_rewards(episode) == pytest.approx(rewards, abs=1e-5)
  assert episode.score.outcome == outcome
  assert episode.score.parts["gain"] == pytest.approx(episode.score.parts["coverage"] - 0.05)


def test_the_checker_finds_what_an_opening_sentence_tells():
  example = case([0.05, 0.1, 0.3, 0.4, 0.15], context=["b-", "c+"])
  (episode,) = scored([consult(["?b", "?c", "!A"], example)])
  assert turn_rewards(episode) == pytest.approx([1, 1.8, 1])
  assert episode.score.parts["coverage"] == pytest.approx(0.7)


def test_with_an_encoder_a_sentence_tells_its_nearest_fact_and_not_knowing_tells_none():
  vectors = {"pain": [2, 0, 0], "ache": [4, 3, 0], "cough": [0, 0, 1], "Hi.": [0, -1, 0]}
  vectors |= {"It aches.": [3, 3, 0], "It hurts.": [1, 0, 0]}
  check = SimilarityCheck("", 0.6)
  check.encoder = lambda texts: np.array([vectors[text] for text in texts])
  tracker, facts = FactTracker(check, Dialogue()), ("pain", "ache", "cough")
  opened, blank = tracker.at_start([Case(facts, "", {}, told, 0) for told in ("It hurts.", "")])
  reply = {"content": "Hi. It aches. I Don\u2019t know if he coughs."}
  assert (opened.known, blank.known) == ({0, 1}, set())
  assert [state.known for state in tracker.after([blank] * 2, [reply] * 2)] == [{1}, {1}]


def test_with_to_go_a_question_also_earns_what_follows_it():
  episode = consult(["?b", "?z", "c", "!C"], case([0.05, 0.1, 0.3, 0.4, 0.15]))
  assert turn_rewards(scored([episode], to_go=True)[0]) == pytest.approx([6.1, 5.2, 4.2, 4])
  with pytest.raises(UserError, match="once for each of its tokens"):
    InformationGain(config=configured(advantage={"name": "gae"}))


def test_without_weights_the_reward_is_the_outcome_and_has_no_token_advantage():
  group = scored([consult(["?b", answer], case()) for answer in ("!C", "!A")])
  assert [episode.score.total for episode in group] == [1, 0]
  with pytest.raises(UserError, match="weigh_facts in rollout"):
    token_baseline([group])


@pytest.mark.parametrize(
  ("model", "method", "cause"),
  [
    ("Patient", "generate", "The patient failed: down"),
    ("Checker", "generate", "The checker failed: down"),
    ("Checker", "probabilities", "The checker failed: down"),
  ],
)
def test_a_failed_model_costs_the_episode_its_reward(model, method, cause, monkeypatch):
  def down(self, prompts, *_, **__):
    return [Failure("down")] * len(prompts)

  monkeypatch.setattr(getattr(scripted, model), method, down)
  example = case([0.2] * 5)
  example.fields.update(opening="", shown=0)
  group = scored([consult(turns, example) for turns in (["?b", "!C"], ["!C"], ["!A"])])
  assert group[0].score.total is None and cause in group[0].score.error
  ((failed, right, wrong),) = token_baseline([group])
  assert not failed.any() and (right[0], wrong[0]) == pytest.approx((1.5, -1.5))


def test_the_patient_answers_all_waiting_questions_at_once_and_calls_the_last(monkeypatch):
  batches, generate = [], scripted.Patient.generate
  monkeypatch.setattr(
    scripted.Patient, "generate", lambda s, p, **_: batches.append(len(p)) or generate(s, p)
  )
  patient = Consultation(config=configured())
  begun = [patient.begin(case(), turns) for turns in (["?b"], ["?z"], ["?a", "?c", "? b"])]
  assert [result()[0]["content"] for result in begun] == ["b-", "0", "b-."]
  assert batches == [2]
  with pytest.raises(UserError, match="is not a case"):
    patient(Example("--prompt 1", "Hello"), ["?b"])


def test_turns_are_read_by_their_first_marker():
  read = Dialogue().read
  assert read(" Question: is the answer: B?") == (False, 1, "is the answer: B?")
  assert read("I see. ANSWER: (b)").choice == "B" and read("B").choice is None
  assert read("question: Any fever? Or chills?\nYes.").question == "Any fever?"
  assert read("question: I see.\nAny fever?").question == "Any fever?"
  assert "at most 10 questions" in Dialogue().briefed(11)
  with pytest.raises(UserError, match="neither"):
    Dialogue.of(configured(dialogue={"question": "!!"}))


@pytest.mark.parametrize(
  ("opening", "context", "told", "shown"),
  [
    ("first_sentence", ["A man {x} coughs.", "More."], "A man {x} coughs.\n\n", 0),
    ("first_sentence", "Mr. Li is 3.5 m tall. More.", "Mr. Li is 3.5 m tall.\n\n", 0),
    ("first_sentence", [], "One.\n\n", 1),
    ("half", ["Unused."], "One. Two.\n\n", 2),
    ("none", None, "", 0),
  ],
)
def test_a_row_becomes_a_case(opening, context, told, shown):
  facts = ["1. One.", "2) Two.", " ", "3.5 is three.", "4. Four."]
  row = {"facts": facts, "question": "Why?", "options": ["x", "y"], "answer": "y"}
  found = PatientCases(opening=opening)(row | {"context": context})
  assert (found["prompt"], found["answer"]) == (f"{told}Why?\nA. x\nB. y", "B")
  assert (found["facts"], found["shown"]) == (("One.", "Two.", "3.5 is three.", "Four."), shown)


@pytest.mark.parametrize(
  ("change", "error"),
  [({"facts": []}, OddRow), ({"answer": "Z"}, OddRow), ({"facts": [1]}, UserError)],
)
def test_odd_rows_are_dropped_or_refused(change, error):
  with pytest.raises(error):
    case(**change)


def test_weights_come_from_the_valuer_once_or_from_the_row(tmp_path, monkeypatch):
  def weights(example, **options):
    weigh = WeighFacts(None, config=configured(), workdir=Workdir(tmp_path), **options)
    return weigh.weighed([example])[0].fields[WEIGHTS]

  # Each of the two deciding findings doubles the answer's chance, whatever else is known.
  expected = pytest.approx(np.array([1, 1, 2, 2, 1]) / 7)
  assert weights(case(), temperature=1.0) == expected
  assert weights(case(), temperature=1.0, exact_facts=4) == expected
  monkeypatch.setattr(scripted.Valuer, "probabilities", lambda s, p, v: [Failure("down")] * len(p))
  assert weights(case(), temperature=0.5) == pytest.approx(np.array([1, 1, 4, 4, 1]) / 11)
  assert weights(case(question="#2"), uniform=True) == pytest.approx([0.2] * 5)
  assert weights(case(shapley=[2 * math.log(6), 0, 0, 0, 0])) == pytest.approx([0.6, *[0.1] * 4])
  assert weights(case(question="#2")) == pytest.approx([0.2] * 5)
  with pytest.raises(UserError, match="The valuer failed on the first 1 cases: down"):
    WeighFacts(None, config=configured()).check_examples([case()])
  with pytest.raises(UserError, match="for each of 5 facts"):
    weights(case(shapley=[1.0]))


def test_a_full_node_chooses_by_mean_and_exploration():
  children = {"a": Node(0, 1.0, visits=3, total=2.4), "b": Node(0, 0.5, visits=1, total=0.3)}
  root = Node(0, children=children, draws=2, visits=4)
  assert root.scores(2.2) == pytest.approx({"a": 2.2955, "b": 2.8903}, abs=1e-4)
  grow([root], None, None, iterations=1, width=2, exploration=2.2)
  assert (children["b"].visits, children["b"].total, root.visits) == (2, 0.8, 5)


def test_a_tree_keeps_new_nodes_and_merges_equal_turns():
  script, worths = iter("a1a2b3" + "4"), {"1": 0.0, "2": 1.0, "3": 4.0, "4": 2.0}
  root = Node("")
  grow(
    [root],
    lambda nodes, iteration: [next(script)],
    lambda nodes, turns: [Node(t, worths.get(t)) for t in turns],
    iterations=4,
    width=3,
    exploration=0.0,
  )
  found = {turn: (list(n.children), n.visits, n.total) for turn, n in root.children.items()}
  assert found == {"a": (["1", "2"], 2, 1.0), "b": (["3", "4"], 2, 6.0)}


def test_a_teachers_turns_are_put_in_form_and_the_shorter_of_equal_paths_is_kept(monkeypatch):
  script = iter(["I ask ?b\nb+", "?b", "C", "?b", "I ramble", "And on", "Well", "?c", "!A"])
  monkeypatch.setattr(scripted.Teacher, "generate", lambda *_, **__: [Reply(next(script))])
  monkeypatch.setattr(scripted.Teacher, "probabilities", lambda *_: [np.array([0, 0, 1, 0])])
  config, options = configured(rollout={"max_new_tokens": 200}), SearchOptions(iterations=3)
  search = Search(config, PromptEncoder(chat_tokenizer()), Consultation(config=config), options)
  (record,) = search([case([0.05, 0.1, 0.3, 0.4, 0.15])], [0])
  assert [message["content"] for message in record["messages"]] == ["? b", "b-", "! C"]
  assert (record["leaves"], record["gain"]) == (3, pytest.approx(0.3))


@dataclasses.dataclass
class SmallJob:
  config: object
  workdir: Workdir
  demonstrations: list
  demonstrate: object = None
  encode = PromptEncoder(chat_tokenizer())
  run = types.SimpleNamespace(seed=0)

  @property
  def environment(self):
    return Consultation(config=self.config)


def test_the_search_finds_the_deciding_questions_and_is_not_repeated(tmp_path, monkeypatch):
  config = configured(rollout={"max_turns": 3, "max_new_tokens": 200})
  job = SmallJob(
    config, Workdir(tmp_path), datasets.read_source(config, "task:findings", "test", None)
  )
  options = SearchOptions(iterations=64, width=12)
  searched = with_searched_dialogues(job, options)
  assert len(searched.demonstrations) == 2
  for shown in searched.demonstrations:
    (source,) = (example for example in job.demonstrations if example.id == shown.id)
    turns = [message["content"] for message in shown.fields["messages"][::2]]
    complaint = int(source.prompt[-1])
    assert sorted(turns[:2]) == [f"? {name}" for name in "abcd"[complaint : complaint + 2]]
    written = dataclasses.replace(source, answer="\n".join(turns))
    for other in (
      consult(turns, source, config),
      demonstration(written, job.encode, Consultation(config=config)),
    ):
      for field in ("context", "tokens", "chosen"):
        np.testing.assert_array_equal(
          *(getattr(e, field) for e in (searched.demonstrate(shown), other))
        )
  assert json.loads((tmp_path / "search/summary.json").read_text())["questions"] == 2

  monkeypatch.setattr(scripted.Patient, "generate", lambda s, p, **_: [Failure("down")] * len(p))
  assert with_searched_dialogues(job, options).demonstrations == searched.demonstrations
  with pytest.raises(UserError, match="The patient failed: down"):
    with_searched_dialogues(dataclasses.replace(job, config=changed(config, {"seed": 1})), options)


def test_questions_on_one_patient_share_a_split():
  key = PatientCases().split_key
  assert key({"facts": ["1. a", "2. b"], "question": "Why?"}) == key({"facts": "a\nb"})
  assert key({"facts": "a\nb"}) != key({"facts": "a\nc"})
