import jax
import numpy as np
import pytest

from rl_lm.config import changed, load_config
from rl_lm.errors import UserError
from rl_lm.evaluation.statistics import summarize
from rl_lm.model.tokenizer import byte_tokenizer
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.fitting import fitting
from rl_lm.rollout.pairs import compare_pairs, pairs
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.sampling import SamplingParams
from rl_lm.types import Example
from tests.helpers import picked, plain_logprobs, random_params, tiny_card, tiny_run

TEMPLATE = (
  "{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' %}BEFORE{% endif %}"
  "{{ m.content | trim }}<|end|> {% endfor %}"
  "{% if add_generation_prompt %}[assistant]OPEN{% endif %}"
)


def pair(chosen, rejected, probability=1.0):
  fields = {"chosen": chosen, "rejected": rejected, "probability": probability}
  return Example(f"d:{chosen}", "Q", fields=fields)


def collector():
  return GroupCollector(PromptEncoder(tiny_card().tokenizer), SamplingParams(8), 1, None)


@pytest.mark.parametrize(
  ("before", "opened", "text", "written"),
  [
    ("", "", " yes ", "yes<|end|>"),
    ("<think></think>", "", "yes", "<think></think>yes<|end|>"),
    ("", "<think>", "yes", "yes<|end|>"),
    ("", "", "a<|end|>b", "a<|end|>b<|end|>"),
  ],
)
def test_a_response_is_what_the_template_writes_up_to_the_stop(before, opened, text, written):
  tokenizer = byte_tokenizer()
  tokenizer.backend.chat_template = TEMPLATE.replace("BEFORE", before).replace("OPEN", opened)
  ids = PromptEncoder(tokenizer).response(Example("d:1", "Q"), text)
  assert tokenizer.decode(ids, keep_special=True) == written


def test_long_pairs_are_dropped_and_counted_with_their_stop_token(caplog):
  examples, encode = [pair("abc", ""), pair("a", "abcd"), pair("éé", "a")], collector().encode
  assert fitting("d", examples, encode, 9, response_limit=4) == examples[:1]
  assert "Dropped 2 of the 3 pairs of d, starting with d:a" in caplog.text
  with pytest.raises(UserError, match="Every pair"):
    fitting("d", examples, encode, 9, response_limit=3)


def test_a_pair_is_replayed_as_two_scored_episodes():
  replay, run = pairs(collector(), config=load_config("dpo")), tiny_run()
  (group,) = replay([pair("no", "yes", 0.25)], run)
  found = [(run.tokenizer.decode(e.tokens, True), e.score.total, e.off_policy) for e in group]
  assert found == [("yes<|end|>", 0.75, True), ("no<|end|>", 0.25, True)]


@pytest.mark.parametrize(
  "change", [{"advantage.name": "rloo"}, {"rollout.temperature": 0.7}, {"objective.name": "policy"}]
)
def test_settings_that_would_bend_the_loss_are_refused(change):
  with pytest.raises(ValueError, match=next(iter(change))):
    pairs(collector(), config=changed(load_config("dpo"), change))


@pytest.mark.parametrize(("name", "reduce"), [("dpo", np.sum), ("ipo", np.mean)])
def test_pairs_are_ranked_by_log_ratio_and_a_policy_ties_with_itself(name, reduce):
  compare, run = compare_pairs(collector(), config=load_config(name)), tiny_run()
  examples = [pair("yes", "no way"), pair("no way", "yes"), pair("tied", "label", 0.5)]

  def rates():
    summary = summarize(compare(examples, run), error_penalty=1)
    return [summary[key] for key in ("examples", "correct", "abstain", "reward")]

  assert rates() == [2, 0, 1, 0.5]
  run.params["reference"] = run.params["policy"]
  assert rates() == [2, 0, 1, 0.5]
  shardings = jax.tree.map(lambda leaf: leaf.sharding, run.params["policy"])
  run.params["reference"] = jax.device_put(random_params(run.decoder, seed=1), shardings)
  assert rates() == [2, 0.5, 0, 0.5]

  def log_ratio(text):
    context, tokens = run.tokenizer.encode("Q"), run.tokenizer.encode(f"{text}<|end|>")
    new, old = (plain_logprobs(run.decoder, p, context, tokens) for p in run.params.values())
    return float(reduce(picked(new - old, tokens)))

  expected = {text: log_ratio(text) for text in ("yes", "no way")}
  (pick,), _ = compare(examples, run)
  assert list(pick.score.parts.values()) == pytest.approx(list(expected.values()), abs=1e-4)
  assert pick.text == max(expected, key=expected.get)
  assert (pick.score.outcome == "correct") == (pick.text == pick.example.answer)
