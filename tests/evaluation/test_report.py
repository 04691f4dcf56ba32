import json
import re
import sys

import numpy as np
import pytest

from benchmarks.fake_gcs import BUCKET
from rl_lm.checkpoints.files import write_json
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.errors import UserError
from rl_lm.evaluation.report import curves, results, settings, write_report
from rl_lm.evaluation.report.charts import Axis
from rl_lm.evaluation.report.runs import read_arms
from rl_lm.evaluation.report.samples import choose_samples
from rl_lm.evaluation.statistics import summarize
from tests.commands.gcs import empty_bucket
from tests.evaluation.test_statistics import groups
from tests.evaluation.workdirs import sample, write_lines, write_run


def page(*arguments):
  return write_report(*arguments).read_text(encoding="utf-8")


def drawn(chart, points):
  """Reads SVG points back as values, [2, points]."""
  x, y = np.array([point.split(",") for point in points.split()], float).T / 1000
  x, y = (axis.low + at * (axis.high - axis.low) for axis, at in ((chart.x, x), (chart.y, 1 - y)))
  return np.array([x, 10**y if chart.y.log else y])


def summary(outcomes, level="1"):
  return summarize(groups(outcomes, fields={"level": level}), error_penalty=1)


def samples_of(folder):
  (run,) = choose_samples(read_arms([folder]))
  return run["samples"]


@pytest.fixture
def sweep(tmp_path):
  """Two arms. The seeds of `fast` have the rewards 1, 2 and 3 times the step, and one is killed."""
  for seed, outcomes in enumerate(["cccc", "cccw", "ccaw"]):
    for arm, rate in (("fast", 1), ("slow", 0)):
      write_run(
        tmp_path / arm / f"seed_{seed}",
        [{"step": s, "reward": rate * (seed + 1) * s} for s in range(1, 3 if seed == 2 else 4)],
        config={"seed": seed, "rl": {"steps": 3}, "optimizer": {"learning_rate": rate}},
        eval={"before": summary("wwww"), "after": summary(outcomes if rate else "wwww")},
      )
  return tmp_path


def test_curves_survive_gaps_and_a_torn_line(tmp_path):
  records = [{"step": step, "odd": step, "reward": step / 2, "note": "x"} for step in range(3)]
  records[1] |= {"eval/v/score": 4, "odd": float("nan"), "absent": None, "huge": 1e300}
  write_lines(tmp_path / "metrics.jsonl", [*records, [], {}], tail='{"step": 3, "rew')
  text = page(tmp_path)
  assert re.findall("<figcaption>(.*?)<", text) == ["reward", "eval/v/score", "odd"]
  assert 'points="0,955 500,500 1000,45"' in text and "nan" not in text.partition("<main>")[2]


@pytest.mark.parametrize(
  ("values", "log", "labels"),
  [
    ([0, 1], False, "0 0.5 1"),
    ([-3e-7, 1e-7], False, "-3e-7 -2e-7 -1e-7 0 1e-7"),
    ([10_000, 50_000], False, "10k 20k 30k 40k 50k"),
    ([2, 2], False, "1 1.5 2 2.5 3"),
    ([1e-8, 1], True, "1e-8 1e-6 1e-4 0.01 1"),
    ([3e-4, 3e-4], True, "1e-4 2e-4 5e-4"),
  ],
)
def test_ticks_are_round(values, log, labels):
  ticks = Axis.around(np.array(values), log).ticks()
  assert " ".join(label for _, label in ticks).replace("\N{MINUS SIGN}", "-") == labels


@pytest.mark.parametrize("finished", [False, True])
def test_a_sweep_is_shown_by_arm(sweep, finished):
  if finished:
    runs = {arm: {s: f"{arm}/seed_{s}" for s in range(3)} for arm in ("fast", "slow", "function")}
    write_json(sweep / "study.json", {"runs": runs, "figures": {"function": {0: {"x": 1.5}}}})
  arms = read_arms([sweep])
  (chart,) = curves.metric_charts(arms)["Main"]
  fast, slow = chart.lines
  np.testing.assert_allclose(drawn(chart, fast.points), [[1, 2, 3], [2, 4, 4.5]], atol=0.01)
  band = [3, 6, 4.5 + 4.5**0.5, 4.5 - 4.5**0.5, 2, 1]
  np.testing.assert_allclose(drawn(chart, fast.band)[1], band, atol=0.01)
  assert (slow.arm, slow.band) == (1, "")

  (test,) = results.by_set(arms)
  assert test.measures[1].name == "correct"
  assert test.measures[1].arms[0]["after"] == (0.75, 0.5, 1.0, "0.750", "± 0.250")
  starts_and_shares = [bar[1:] for bar in test.levels[0]["1"]["after"]]
  np.testing.assert_allclose(starts_and_shares, [[0, 75], [75, 25 / 3], [250 / 3, 50 / 3]])
  assert settings.differences(arms) == (
    ["", "seed", "optimizer.learning_rate"],
    [(0, ["fast", "0, 1, 2", "1"]), (1, ["slow", "0, 1, 2", "0"])],
  )
  text = page(sweep)
  assert "Not finished: fast, seed 2 (step 2 of 3); slow, seed 2" in text
  assert ("1.500 <small>" in text) == finished


def test_runs_are_named_by_what_tells_them_apart(sweep):
  folders = [sweep / "fast/seed_0", sweep / "slow/seed_0", sweep / "fast/seed_0"]
  assert [arm.name for arm in read_arms(folders)] == ["fast/seed_0", "slow/seed_0"]
  write_json(folders[0] / "config.json", {"reward": {"error_penalty": 5.0}, "data": {"eval": "a"}})
  arms = read_arms({"one": folders[0], "all": sweep})
  assert [arm.name for arm in arms] == ["one", "all: fast", "all: slow"]
  assert "differ in reward.error_penalty, so" in page(sweep / "new", folders)


def test_a_sweep_that_is_being_extended_shows_its_new_arms_and_seeds(sweep):
  write_json(sweep / "study.json", {"runs": {"very fast": {0: "fast/seed_0"}}})
  assert {arm.name: len(arm.runs) for arm in read_arms([sweep])} == {"very fast": 3, "slow": 3}


def test_a_folder_of_runs_and_sweeps_compares_them(tmp_path):
  for name in ("run_10", "run_2", "rates/0.0001/seed_0", "rates/3e-05/seed_0"):
    write_run(tmp_path / name)
  (tmp_path / "data").mkdir()
  for _ in range(2):  # The second time, the page lies among them.
    names = re.findall("<button aria-pressed[^>]*>(.*?)<", page(tmp_path))
    assert names == ["rates: 3e-05", "rates: 0.0001", "run_2", "run_10"]


@pytest.mark.parametrize(
  "names",
  [
    {"a.b.name=x+a.rate=1e+30": "x, rate=1e+30", "a.name=": "name=", "v1.5+kl": "v1.5+kl"},
    {"a.rate=1": "a.rate=1", "b.rate=1": "b.rate=1"},
  ],
)
def test_varied_keys_lose_their_sections_if_the_arms_stay_distinct(names, tmp_path):
  write_json(tmp_path / "study.json", {"runs": {name: {0: "none"} for name in names}})
  assert [arm.name for arm in read_arms([tmp_path])] == list(names.values())


def test_a_later_evaluation_does_not_hide_that_of_training(tmp_path):
  old, new, again = (summary(outcomes) for outcomes in ("wwww", "ccww", "cccc"))
  write_run(tmp_path, evaluations__test_0={"summary": {"sets": {"own": old}}})
  workdir = Workdir(tmp_path)
  trained = {"before": {"sets": {"own": old}}, "after": {"sets": {"own": new}}}
  workdir.write_results(trained | {"gain": {"score": 1.0}})
  for number, sets in enumerate([{"own": old}, {"own": again, "other": old}], 1):
    write_json(workdir.evaluations / f"eval-{number}.json", {})
    workdir.write_results({"after": {"sets": sets}})
  found = results.by_set(read_arms([tmp_path]))
  assert {s.name: [e.mean for e in s.measures[0].arms[0].values()] for s in found} == {
    "own": [-1, 0],
    "own, by --mode=eval": [1],
    "other": [-1],
  }
  assert [list(s.gains) for s in found] == [[0], [], []]


def test_evaluation_shows_every_set_with_intervals(tmp_path):
  old, new = summary("aaaa"), summary("cccw")
  found = {
    "before": old | {"sets": {"easy": old, "hard": old}},
    "after": new | {"sets": {"easy": new, "hard": old}},
    "gain": {"score": 0.5, "interval": [0.25, 0.75]},
  }
  write_json(tmp_path / "eval.json", found)
  easy, hard = results.by_set(read_arms([tmp_path]))
  assert easy.measures[1].arms[0]["after"][:3] == (0.75, *new["intervals"]["correct"])
  assert (hard.name, hard.gains, hard.measures[1].arms[0]["after"].mean) == ("hard", {}, 0)
  assert "+0.500</p><small>[0.250, 0.750]" in page(tmp_path)


def test_an_unfinished_run_shows_its_first_evaluation(tmp_path):
  write_run(tmp_path, evaluations__test_0={"summary": summary("caww"), "samples": {}})
  (test,) = results.by_set(read_arms([tmp_path]))
  assert {when: e.mean for when, e in test.measures[0].arms[0].items()} == {"before": -0.25}
  assert "-0.250" in page(tmp_path)


def test_spectra_and_their_drift(tmp_path):
  spectra = {0: [4, 2, 1], 5: [4, 2.04, 1], 10: [4.004, 2.04, 0.6]}
  write_run(
    tmp_path, **{f"evaluations__spectra_{s}": {"q": x, "k": []} for s, x in spectra.items()}
  )
  (values,), (change,), (drift,) = curves.spectrum_charts(read_arms([tmp_path])).values()
  found = {line.style: drawn(values, line.points)[1] for line in values.lines}
  np.testing.assert_allclose([found["dashed"], found[""]], [spectra[0], spectra[10]], atol=0.002)
  np.testing.assert_allclose(drawn(change, change.lines[0].points)[1], [1e-3, 1e-2, 0.1], rtol=0.01)
  np.testing.assert_allclose(drawn(drift, drift.lines[0].points), [[5, 10], [0.01, 0.1]], rtol=0.01)
  (tmp_path / "evaluations/spectra-5.json").unlink()
  assert len(curves.spectrum_charts(read_arms([tmp_path]))) == 2


def test_a_long_run_gives_a_small_page_that_spans_it(tmp_path):
  # Thinning must neither lose the rare lines nor give them more than their weight.
  metrics = [{"step": i, "reward": 0} for i in range(1, 16_001)]
  metrics[9::10] = [line | {"reward": 1, "eval/v/score": 1} for line in metrics[9::10]]
  metrics[77]["rare"] = metrics[77]["rarer"] = 1
  samples = [sample(step, completion=f"a{'x' * 20_000}z") for step in range(1, 401)]
  write_run(tmp_path, metrics, samples)
  charts = curves.metric_charts(read_arms([tmp_path]))
  reward = charts["Main"][0]
  pale, trend = (drawn(reward, line.points)[1] for line in reward.lines)
  assert (len(pale), len(trend)) == (160, 20)
  assert np.r_[pale, trend] == pytest.approx(0.1, abs=0.01)
  assert [chart.title for chart in charts["Unchanging"]] == ["eval/v/score"]
  assert [chart.title for chart in charts["Other"]] == ["rare", "rarer"]
  found = samples_of(tmp_path)
  steps = [shown["step"] for shown in found]
  assert (steps[0], steps[-1]) == (1, 400) and 0 < min(np.diff(steps)) <= max(np.diff(steps)) < 40
  assert re.fullmatch(r"ax+\n\[16,062 characters left out\]\nx+z", found[0]["turns"][-1][1])
  assert len(page(tmp_path)) < 400_000


def test_evaluations_show_the_same_prompts_and_a_huge_one_is_read_in_part(tmp_path):
  def saved(count, length):
    record = sample(completion="x" * length)
    return {"summary": {}, "samples": {"s": [[record | {"example": i}] for i in range(count)]}}

  files = {f"evaluations__test_{step}": saved(300, 1000) for step in (0, 3, 20)}
  found = samples_of(write_run(tmp_path, evaluations__eval_1=saved(300, 10_000), **files))
  before, after, alone = (
    [int(shown["example"]) for shown in found if shown.get("step") == step]
    for step in (0, 20, None)
  )
  assert before[:50] == after[:50] and 50 < len(before) < 150 and max(before) > 250
  assert alone and max(alone) < 170 and len(found) == len(before + after + alone)


def test_equal_samples_are_shown_once_with_their_count(tmp_path):
  samples = [sample(), sample(reward=0.0), sample(), sample(2)]
  found = samples_of(write_run(tmp_path, samples=samples))
  assert [(s["step"], s["reward"], s.get("times", 1)) for s in found] == [
    (1, 1, 2),
    (1, 0, 1),
    (2, 1, 1),
  ]


def test_a_hundred_runs_share_one_budget(tmp_path):
  samples = [sample(step, completion="x" * 300) for step in range(1, 101)]
  runs = [write_run(tmp_path / str(i), [{"step": 1, "reward": i}], samples) for i in range(100)]
  text = page(tmp_path, runs)
  shown = json.loads(re.search('type="application/json">(.*?)</script>', text)[1])
  assert len(text) < 800_000 and [run["samples"][-1]["step"] for run in shown] == [100] * 100


def test_a_bucket_gives_the_same_page(sweep):
  write_lines(sweep / "fast/seed_0/samples.jsonl", [sample(step) for step in range(3000)])
  write_json(sweep / "fast/seed_0/evaluations/spectra-0.json", {"q": [2, 1]})
  gcs = empty_bucket()
  for path in sweep.rglob("*.json*"):
    gcs.set(str(path.relative_to(sweep.parent)), path.read_bytes())
  assert page(f"gs://{BUCKET}/{sweep.name}") == page(sweep)


def test_what_is_no_run_is_refused_and_nothing_is_overwritten(tmp_path):
  write_json(tmp_path / "config.json", {"model_type": "llama"})
  for arguments in [[tmp_path], [tmp_path / "absent"], [tmp_path, [tmp_path / "absent"]]]:
    with pytest.raises(UserError, match=r"holds no run.*--runs"):
      write_report(*arguments)
  assert [path.name for path in tmp_path.iterdir()] == ["config.json"]
  (write_run(tmp_path) / "report.html").write_text("mine")
  with pytest.raises(UserError, match="would overwrite"):
    write_report(tmp_path)


def test_it_draws_without_matplotlib(sweep, monkeypatch):
  for name in {"matplotlib", *(name for name in sys.modules if name.startswith("matplotlib"))}:
    monkeypatch.setitem(sys.modules, name, None)
  assert "<polyline" in page(sweep)
