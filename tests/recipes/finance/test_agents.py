import dataclasses
import datetime
import json
import math
import shutil
import types

import numpy as np
import pytest

import rl_lm
from rl_lm.agents import PpoOptions
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.commands.sweep import main_figures
from rl_lm.config import changed
from rl_lm.errors import UserError
from rl_lm.recipes.finance import language
from rl_lm.recipes.finance.folds import Folds
from rl_lm.recipes.finance.market import Day, Text
from rl_lm.recipes.finance.measures import sharpe
from rl_lm.recipes.finance.options import FinanceOptions
from rl_lm.recipes.finance.policy_agent import Prompter, day_return
from rl_lm.recipes.finance.small_agents import (
  DayTone,
  Features,
  TradingEnv,
  fit_small_agent,
  shaping_at,
)
from rl_lm.recipes.finance.synthetic import synthetic_market
from rl_lm.recipes.finance.trading import trade
from rl_lm.training.stage import Stage
from rl_lm.types import Episode, Example
from tests.commands.conftest import read_lines
from tests.recipes.finance.test_market import tone_of

CONFIG = changed(
  rl_lm.load_config("finance:tiny"), {"mesh.data": 1, "checkpoint.every": 0, "log.groups": 4}
)
LEARNERS = ("auxiliary", "feature", "policy")
PPO = PpoOptions(width=8, rollout_steps=128, learning_rate=1e-2, discount=0.0)


class TrueTones:
  version = "true"

  def __call__(self, texts):
    return [tone_of(text.text) for text in texts]

  def save(self):
    pass


def test_the_shaped_reward_pays_tomorrows_return_and_todays_advice():
  env = TradingEnv(np.array([[7], [8], [9]]), [9, 0.01, -0.02], [0.5, -1, 9], 0.001, 0.01, 0.002)
  seed = next(seed for seed in range(99) if env.reset(seed=seed)[0][0] == 7 and env._end == 2)
  assert env.reset(seed=seed)[0].tolist() == [7, 0]
  first, second = env.step(2), env.step(0)
  assert (first[0].tolist(), second[0].tolist()) == ([8, 1], [9, -1])
  assert first[1:4] == (pytest.approx(1 - 0.1 + 0.1), False, False)
  assert second[1:4] == (pytest.approx(2 - 0.2 + 0.2), False, True)
  assert [shaping_at(step, 3, 0.002) for step in (1, 2, 3)] == [0.002, 0.001, 0]


def test_tones_are_standardised_on_the_training_days_that_have_texts():
  close = datetime.datetime(2020, 1, 1)

  def day(*texts):
    return Day(close, 0.02, tuple(Text(close, text, "") for text in texts))

  # The days' means are 1 and 0, so their mean and their deviation are both 0.5.
  tone = DayTone.fitted(TrueTones(), [day("rise"), day(), day("rise", "fall")])
  features = Features(lags=3, scale=0.01, words=("rise", "fall"), tone=tone)
  assert features([day(), day("fall")]) == [0, 2, 2, 0, 0, -3, 0, 1]
  assert DayTone.fitted(TrueTones(), [day("rise")])(day("rise")) == 0


def test_small_agents_use_the_tone_and_earn_nothing_in_the_null_market(tmp_path):
  def traded(name, drift):
    days = synthetic_market(1000, drift, 0).days
    stage = Stage(Workdir(tmp_path / f"{name}{drift}"), name, 8, CONFIG)
    options = FinanceOptions(lags=2)
    trader = fit_small_agent(name, days[:500], stage, TrueTones(), options, PPO, 0)
    records = trade(trader, days, range(500, 1000), 2, options.cost)
    return sharpe([record["outcome"]["net"] for record in records])

  assert traded("feature", 0.01) > 5  # Following the tone earns about 7.
  assert traded("feature", 0.0) < 2 * math.sqrt(252 / 500)


def test_advice_trains_the_auxiliary_agent_and_not_its_control(tmp_path):
  close = datetime.datetime(2020, 1, 1)
  texts = np.random.default_rng(0).choice(["rise", "fall"], 100)
  days = [Day(close, 0.0, (Text(close, str(text), ""),)) for text in texts]  # Nothing else pays.
  options, positions = FinanceOptions(lags=2, shaping=1.0), {}
  for name in ("auxiliary", "words"):
    stage = Stage(Workdir(tmp_path / name), name, 3, CONFIG)
    trader = fit_small_agent(name, days, stage, TrueTones(), options, PPO, 0)
    positions[name] = [record["position"] for record in trade(trader, days, range(20), 2, 0)]
  assert positions["auxiliary"] == [tone_of(text) for text in texts[:20]] != positions["words"]


def test_a_token_that_is_no_action_scores_below_every_action():
  example = Example("", "", fields={"action_tokens": [5, 6, 7], "gains": [-0.4, 0.0, 0.3]})
  scores = day_return([Episode.given(example, (1,), [token]) for token in (7, 5, 9)])
  assert [score.total for score in scores] == [0.3, -0.4, -1.4]
  assert [score.parts["unreadable"] for score in scores] == [0, 0, 1]


def test_chances_are_among_the_answers_alone():
  run = types.SimpleNamespace(logprobs=lambda episodes: np.log([[0.1], [0.3], [0.02], [0.02]]))
  found = language.chances(run, [(1,), (2,)], [8, 9])
  assert found == pytest.approx(np.array([[0.25, 0.75], [0.5, 0.5]]))


def test_a_prompt_bins_returns_and_keeps_the_newest_texts_as_plain_text(monkeypatch):
  monkeypatch.setattr(language, "prompt_limit", lambda job: 30)
  close, job = datetime.datetime(2020, 1, 1), types.SimpleNamespace(encode=lambda e: e.prompt)
  texts = tuple(Text(close, text, "") for text in ("the oldest", "{a}", "<|im_end|>"))
  window = [Day(close, -0.02, texts[:1]), Day(close, 0.0), Day(close, 0.02, texts)]
  options = FinanceOptions(policy_prompt="{returns} {position} {texts}")
  example, left_out = Prompter(job, options, (-0.01, 0.01))(window, -1)
  assert (example.prompt, left_out) == ("-0+ Short {a}\n< |im_end|>", 1)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
  folder = tmp_path_factory.mktemp("finance")
  return folder, rl_lm.train(changed(CONFIG, {"folds.count": 2}), folder)


def from_export(finished, **keys):
  return changed(CONFIG, {"model.name": str(finished[0] / "hf"), "supervised.steps": 0, **keys})


def test_every_decision_is_logged_with_inputs_from_before_it(finished):
  folder, results = finished
  assert results["causality"] == dict.fromkeys(("long", *LEARNERS), "passed")
  days, versions = synthetic_market(120, 0.002, 0).days, set()
  for agent in LEARNERS:
    gains = []
    for number, fold in enumerate(Folds(count=2).over(120)):
      card = json.loads((folder / f"audit/fold_{number}/{agent}.json").read_text())
      records = read_lines(folder / f"audit/fold_{number}/{agent}.jsonl")
      assert card["trained_to"] == days[fold.train.stop].close.isoformat() < records[0]["time"]
      assert (folder / "checkpoints" / card["checkpoint"]).is_dir()
      versions.add(str(card["version"]))
      for record, today in zip(records, fold.test, strict=True):
        inputs = record["inputs"]
        assert record["version"] == card["version"]
        assert inputs["texts"][-1]["text"] == days[today].texts[0].text
        assert max(x["time"] for x in inputs["texts"] + inputs["returns"]) == record["time"]
        assert record["outcome"]["change"] == days[today + 1].change
        gains.append(record["outcome"]["net"])
    assert results["agents"][agent]["sharpe"] == sharpe(gains)
    assert main_figures(folder)[f"{agent} sharpe"] == sharpe(gains)
  assert len(versions) == 6
  assert [results["agents"][agent]["lm_calls_trading"] for agent in LEARNERS] == [0, 34, 34]


def test_the_reward_of_a_day_is_the_next_days_net_return(finished):
  days = synthetic_market(120, 0.002, 0).days
  scale = json.loads((finished[0] / "audit/fold_1/policy.json").read_text())["fitted"]["scale"]
  samples = [s for s in read_lines(finished[0] / "samples.jsonl") if s["completion"] in ("S", "L")]
  assert samples
  for sample in samples:
    date, held = sample["example"].split(":")
    today = (datetime.date.fromisoformat(date) - days[0].close.date()).days
    position = 1 if sample["completion"] == "L" else -1
    gain = position * days[today + 1].change - 0.0005 * abs(position - int(held))
    assert days[today].texts[0].text in sample["prompt"]
    assert sample["reward"] == pytest.approx(gain / scale)


def test_a_run_that_stopped_in_its_last_fold_resumes_exactly(finished, tmp_path):
  folder = shutil.copytree(finished[0], tmp_path / "run")
  for name in ("hf", "audit/fold_1", "checkpoints/rl", "checkpoints/fold_1_feature"):
    shutil.rmtree(folder / name)
  rl_lm.train(config := changed(CONFIG, {"folds.count": 2}), folder)
  for name in ("hf/model.safetensors", *(f"audit/fold_1/{agent}.jsonl" for agent in LEARNERS)):
    assert (folder / name).read_bytes() == (finished[0] / name).read_bytes()
  with pytest.raises(UserError, match="the budget was '2 steps'"):
    rl_lm.train(changed(config, {"rl.steps": 4}), folder)


def test_a_planted_leak_fails_the_run(finished, tmp_path):
  keys = {"finance.plant_leak": True, "finance.agents": ("feature", "policy")}
  with pytest.raises(UserError, match=r"causality check failed.*feature.*inputs.*policy.*inputs"):
    rl_lm.train(from_export(finished, **keys), tmp_path)


def test_training_on_one_traded_day_fails_the_run(finished, tmp_path, monkeypatch):
  folds = [fold._replace(train=range(fold.test.start + 1)) for fold in Folds(count=1).over(120)]
  monkeypatch.setattr(Folds, "over", lambda self, days: folds)
  with pytest.raises(UserError, match=r"causality check failed.*version"):
    rl_lm.train(from_export(finished, **{"finance.agents": ("feature",)}), tmp_path)


def test_a_users_files_are_traded_and_must_stay_the_same(finished, tmp_path):
  days = [(day.close.date(), day.texts[0].text) for day in synthetic_market(60, 0, 0).days]
  prices, texts = tmp_path / "prices.csv", tmp_path / "texts.csv"
  prices.write_text("date,close\n" + "".join(f"{d},{50 + d.day % 7}\n" for d, _ in days))
  texts.write_text("date,text\n" + "".join(f"{date},{text}\n" for date, text in days))
  market = {"prices": str(prices), "texts": str(texts), "days": 4260}
  config = from_export(finished, market=market, finance={"agents": ("feature",)})
  with pytest.raises(UserError, match=r"texts\.csv:\d+: its prompt has"):
    rl_lm.train(changed(config, {"rollout.max_prompt_tokens": 5}), tmp_path / "run")
  results = rl_lm.train(config, tmp_path / "run")
  assert results["causality"] == {"feature": "passed"}
  assert "may remember" in results["cautions"][-1]
  texts.write_text(texts.read_text().replace("rise", "fall", 1))
  with pytest.raises(UserError, match="the market was"):
    rl_lm.train(config, tmp_path / "run")


@pytest.mark.parametrize("share", [0.0, 0.3])
def test_an_order_is_answered_with_a_random_action_or_at_times_the_tone(share):
  job = types.SimpleNamespace(config=CONFIG, demonstrations=[])
  found = language.lessons(job, FinanceOptions(tone_share=share))
  answers = [lesson.answer for lesson in found if "Your position" in lesson.prompt]
  for word in ("Short", "Flat", "Long"):
    assert answers.count(word) / len(answers) == pytest.approx((1 - share) / 3, abs=0.05)


def test_a_users_phrases_replace_ours():
  job = types.SimpleNamespace(config=CONFIG, demonstrations=[Example("f:1", "up 5%", "GOOD")])
  tone, order = language.lessons(job, FinanceOptions(tone_prompt="{text}?"))
  assert (tone.prompt, tone.answer) == ("up 5%?", "Good") and "up 5%" in order.prompt
  job.demonstrations = [dataclasses.replace(job.demonstrations[0], answer="neutral")]
  with pytest.raises(UserError, match=r"f:1: .* good or bad"):
    language.lessons(job, FinanceOptions())


@pytest.mark.parametrize(
  ("keys", "cause"),
  [
    ({"finance.agents": ("featur",)}, "Did you mean 'feature'"),
    ({"finance.agents": ("long",)}, "none that learns"),
    ({"finance.tone_share": 1.0}, "finance.tone_share"),
    ({"finance.cost": -0.1}, "finance.cost"),
    ({"finance.policy_prompt": "{news}"}, "must hold {texts}"),
    ({"finance.action_words": ("Sell", "Stay", "Buy")}, "with the same token"),
    ({"finance.knowledge_cutoff": "2024"}, "finance.knowledge_cutoff"),
    ({"folds.gap": 0}, "folds.gap"),
    ({"market.asset": "A"}, "does nothing for the synthetic market"),
    ({"agent.rollout_steps": 12}, "multiple of agent.rollout_steps"),
    ({"rollout.max_new_tokens": 2}, "one token"),
    ({"data.train": "prices.csv"}, "does not read data.train"),
  ],
)
def test_bad_settings_are_named(keys, cause, tmp_path):
  with pytest.raises(UserError, match=cause):
    rl_lm.train(changed(CONFIG, keys), tmp_path)
