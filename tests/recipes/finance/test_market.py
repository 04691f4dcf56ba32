import dataclasses
import datetime

import numpy as np
import pytest

from rl_lm.errors import UserError
from rl_lm.recipes.finance import causality, results
from rl_lm.recipes.finance.folds import Fold, Folds
from rl_lm.recipes.finance.market import Day
from rl_lm.recipes.finance.measures import measures, sharpe
from rl_lm.recipes.finance.synthetic import VERBS, draw_regimes, labelled_phrases, synthetic_market
from rl_lm.recipes.finance.trading import Decision, Trader, rule, trade
from rl_lm.recipes.finance.walk import Trail


def tone_of(text):
  return (1 if text.split()[-1] in VERBS[1] else -1) * (-1 if " not " in text else 1)


def trader(position):
  return Trader(lambda window, held: Decision(np.eye(3)[position(window) + 1].tolist()), {})


FOLLOWS_TONE = trader(lambda window: tone_of(window[-1].texts[-1].text))


def summary(*blocks):
  return results.summary([Trail({"seconds": 0, "lm_calls": 0}, records) for records in blocks])


def test_the_worked_example():
  closes = [datetime.datetime(2020, 1, n + 1) for n in range(5)]
  days = list(map(Day, closes, (0.5, 0.01, -0.02, 0.03, 0.01)))
  planned = trader(lambda window: (1, 1, -1, 0)[window[-1].close.day - 1])
  records = trade(planned, days, range(4), lags=2, cost=0.001)
  assert [r["outcome"]["net"] for r in records] == pytest.approx([0.009, -0.02, -0.032, -0.001])
  # The mean is -0.011, and the squared deviations add up to 0.001022.
  worked = dict(sharpe=-9.4608, sharpe_error=8.6133, wealth=0.95622, drawdown=0.05231, turnover=1)
  assert {key: summary(records)[key] for key in worked} == pytest.approx(worked, rel=1e-4)


def test_each_block_starts_flat():
  days = synthetic_market(8, 0.0, 0).days
  blocks = [trade(rule("long", 0), days, block, 1, 0.01) for block in (range(4), range(4, 8))]
  assert summary(*blocks)["turnover"] == 2 / 8
  assert blocks[1][0]["outcome"]["net"] == days[5].change - 0.01


def test_the_first_peak_is_1_and_ruin_is_final():
  assert measures([-0.1, 0.05], [1, 0])["drawdown"] == pytest.approx(0.1)
  ruined = measures([-1.5, -1.5], [1, 0])  # A short position, while the price more than doubles.
  assert (ruined["wealth"], ruined["drawdown"]) == (0, 1)
  assert sharpe([0.1] * 3) == 0


def test_the_folds_roll_forward_and_leave_no_day_over():
  assert Folds().over(4260) == [
    Fold(range(o, o + 2000), range(o + 2005, o + 2255), range(o + 2260, o + 2760))
    for o in (0, 500, 1000, 1500)
  ]
  folds = Folds(count=3, train=10, validation=4, gap=1).over(27)
  assert [day for fold in folds for day in fold.test] == list(range(16, 27))
  with pytest.raises(UserError, match="21 days are too few"):
    Folds(count=3, train=10, validation=4, gap=1).over(21)


@pytest.mark.parametrize(("cost", "tone", "regime"), [(0, 1.88, 3.17), (0.0005, 1.32, 3.01)])
def test_known_rules_earn_what_theory_says(cost, tone, regime):
  # The tone earns 0.6 of the drift and flips on (1 - 0.36 * 0.8) / 2 of the days.
  regimes, tones, noise = draw_regimes(400_001, 0)
  changes = 0.002 * regimes[:-1] + 0.01 * noise[1:]
  for positions, expected in ((tones[:-1], tone), (regimes[:-1], regime)):
    gains = positions * changes - cost * abs(np.diff(positions, prepend=0))
    assert sharpe(gains) == pytest.approx(expected, abs=0.075)  # Three standard errors.


def test_a_headline_has_the_days_tone_and_the_regime_moves_the_next_return():
  market, null = synthetic_market(300, 0.002, 3), synthetic_market(300, 0.0, 3)
  regimes, tones, _ = draw_regimes(301, 3)
  assert [tone_of(day.texts[0].text) for day in market.days] == tones.tolist()
  assert (market.changes - null.changes)[1:] == pytest.approx(0.002 * regimes[:-1])
  lessons = dict(labelled_phrases(500, 3))
  assert all(tone_of(text) == tone for text, tone in lessons.items())
  assert not lessons.keys() & {text.text for text in market.texts}


def test_a_planted_leak_earns_the_impossible_and_is_called_so():
  null = synthetic_market(2000, 0.0, 0)
  markets = {"honest": null, "leaky": causality.with_leak(null, 0)}
  found = {k: summary(trade(FOLLOWS_TONE, m.days, range(2000), 1, 0)) for k, m in markets.items()}
  # sqrt(252) * E|x| / std|x| for a normal x.
  assert found["leaky"]["sharpe"] == pytest.approx(21.0, abs=1)
  assert abs(found["honest"]["sharpe"]) < 0.71
  (caution,) = results.agent_cautions(found | {"long": found["leaky"]}, 3.2)  # It reads no text.
  assert "of leaky" in caution


def _tomorrows_texts(market):
  early = [text._replace(time=text.time - datetime.timedelta(days=1)) for text in market.texts]
  return dataclasses.replace(market, texts=early)


def _centred_on_all_days(market):
  return dataclasses.replace(market, changes=market.changes - market.changes.mean())


@pytest.mark.parametrize("seed", range(8))
def test_another_future_shows_every_leak_and_nothing_else(seed):
  market = synthetic_market(30, 0.002, seed)
  other = causality.with_other_future(market, 20, seed)
  assert other.days[:21] == market.days[:21]
  assert all(
    a.change != b.change and a.texts != b.texts
    for a, b in zip(other.days[21:], market.days[21:], strict=True)
  )

  def decide(window, held):
    return Decision([0, 1, 0], {"change": window[-1].change, "text": window[-1].texts[-1].text})

  def difference(prepare):
    real, rerun = (
      trade(Trader(decide, {}), prepare(m).days, range(10, stop), 3, 0)
      for m, stop in ((market, 29), (other, 21))
    )
    return causality.first_difference(real, rerun)

  assert difference(lambda m: m) is None
  for leak in (lambda m: causality.with_leak(m, seed), _tomorrows_texts):
    assert difference(leak) == "inputs differed at 2100-01-21T21:00:00+00:00"
  assert "2100-01-11" in difference(_centred_on_all_days)


def test_days_that_the_model_may_remember_are_flagged():
  traded = [datetime.datetime(2020, 1, day) for day in (1, 2, 3)]
  assert "Set finance.knowledge_cutoff" in next(results.memory_cautions(traded, None))
  assert "2 of the 3" in next(results.memory_cautions(traded, datetime.date(2020, 1, 2)))
  assert not list(results.memory_cautions(traded, datetime.date(2019, 12, 31)))
