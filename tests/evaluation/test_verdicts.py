import json

import pytest

from rl_lm.evaluation.report import write_report
from rl_lm.evaluation.studies import Study
from rl_lm.evaluation.verdicts import judge
from tests.evaluation.workdirs import write_run


def trials(figure="score", **arms):
  return {arm: {seed: {figure: x} for seed, x in enumerate(xs)} for arm, xs in arms.items()}


# The seeds differ far more than the arms do.
THREE = trials(low=[0.1, 0.5, 0.9], high=[0.2, 0.61, 0.99], near=[0.3, 0.5, 0.9])


def test_a_lead_is_paired_by_seed():
  verdict = judge(THREE)
  low, near = verdict.leads
  # The gaps are 0.1, 0.11 and 0.09, whose deviation is 0.01. Student's t for 2 degrees is 4.3027.
  margin = 4.3027 * 0.01 / 3**0.5
  assert (verdict.leader, low.arm) == ("high", "low")
  assert (low.mean, *low.interval) == pytest.approx((0.1, 0.1 - margin, 0.1 + margin), abs=1e-5)
  assert (low.is_clear, near.is_clear) == (True, False)


@pytest.mark.parametrize(
  ("found", "said"),
  [
    (THREE, "high has the highest score in 3 seeds. Its lead is beyond seed noise over low, and"),
    (THREE, ", and within seed noise over near."),
    (trials(a=[1, 2], b=[2, 3.01]), "2 seeds. Its lead is beyond seed noise over a."),
    (trials(a=[1, 2], b=[2, 1.5]), "2 seeds. Its lead is within seed noise over a."),
    (trials(a=[1], b=[9]), "1 seed. Its lead is without a spread to judge it by over a."),
    (trials(a=[0.1, 0.2], b=[0.2, 0.3]), "Its lead is without a spread"),
    (trials(a=[1, 2], b=[1, 2]), "The arms have the same score with every seed."),
    (trials(a=[1, 2], b=[2, 4], c=[None, None]), "It is missing for c."),
    (trials("train_reward", a=[1, 2], b=[0, 0]), "a has the highest train_reward"),
  ],
)
def test_the_sentence(found, said):
  assert said in str(judge(found))


def test_only_seeds_that_all_arms_have_are_compared():
  verdict = judge(trials(a=[1, 1, 9], b=[2, 2, None]))
  assert (verdict.leader, verdict.leads[0].mean) == ("b", 1)
  assert judge(trials(a=[1, None], b=[None, 2])) is None
  assert judge(trials(a=[1, 2])) is None


def test_a_figure_that_few_trials_have_is_not_the_headline():
  found = trials(a=[1, 1, 1], b=[0, 0, 0])
  found["a"][0]["reward"], found["b"][0]["reward"] = 0, 1
  assert judge(found)[:2] == ("score", "a")


@pytest.mark.parametrize(
  ("key", "values", "judged"), [("error_penalty", (0, 1), False), ("name", ("a", "b"), True)]
)
def test_scores_that_mean_different_things_get_no_verdict(key, values, judged, tmp_path):
  figures = trials(a=[1], b=[0])
  folders = {arm: {0: tmp_path / arm} for arm in figures}
  for arm, value in zip(figures, values, strict=True):
    write_run(tmp_path / arm)
    (tmp_path / arm / "config.json").write_text(json.dumps({"reward": {key: value}}))
  runs = {arm: {0: arm} for arm in figures}
  (tmp_path / "study.json").write_text(json.dumps({"runs": runs, "figures": figures}))
  for text in (Study(figures, folders).summary(), write_report(tmp_path).read_text()):
    assert ("No verdict" not in text) == ("by seed, with its" in text) == judged


def test_a_figure_of_unknown_direction_is_judged_only_if_asked():
  study = Study(trials("length", a=[1, 2], b=[3, 4]), {})
  assert study.summary() == study.table() and study.verdict("length").leader == "b"


def test_the_table_and_the_report_give_it_as_text(tmp_path):
  figures = {f"<b>{arm}": seeds for arm, seeds in THREE.items()}
  assert r"\<b\>high has the highest score" in Study(figures, {}).summary()
  runs = {arm: {seed: f"{arm[3:]}/seed_{seed}" for seed in range(3)} for arm in figures}
  write_run(tmp_path, study={"runs": runs, "figures": figures})
  (tmp_path / "metrics.jsonl").unlink()
  page = write_report(tmp_path).read_text()
  assert "&lt;b&gt;high has the highest score" in page and "+0.100 (+0.075 to +0.125)" in page
