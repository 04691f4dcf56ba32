import json
import re

import pytest

from rl_lm.errors import UserError
from rl_lm.evaluation.report import write_report
from rl_lm.evaluation.statistics import summarize
from tests.evaluation.test_statistics import groups


def write_lines(path, records, tail=""):
  path.write_text("".join(json.dumps(record) + "\n" for record in records) + tail)


def page(workdir):
  return write_report(workdir).read_text(encoding="utf-8")


def test_curves_survive_gaps_and_a_torn_line(tmp_path):
  records = [{"step": step, "entropy": 1.0, "reward": step / 2, "note": "x"} for step in range(3)]
  records[1] |= {"rare": 4, "entropy": float("nan"), "absent": None}
  write_lines(tmp_path / "metrics.jsonl", records, tail='{"step": 3, "rew')
  text = page(tmp_path)
  assert re.findall("<figcaption>(.*?)<", text) == ["reward", "entropy", "rare"]
  assert "55.0,110.0 170.0,60.0 285.0,10.0" in text and "nan" not in text


def test_long_run_gives_a_small_page(tmp_path):
  write_lines(tmp_path / "metrics.jsonl", [{"step": i, "reward": i % 7} for i in range(5000)])
  write_lines(tmp_path / "samples.jsonl", [{"completion": f"text {i}."} for i in range(5000)])
  text = page(tmp_path)
  assert "text 4999." in text and "text 4900." not in text and len(text) < 20_000


def test_evaluation_shows_every_set(tmp_path):
  old, new = (summarize(groups(row), error_penalty=1) for row in ("aaaa", "cccw"))
  results = {
    "before": old | {"sets": {"easy": old, "hard": old}},
    "after": new | {"sets": {"easy": new, "hard": old}},
    "gain": {"score": 0.5, "interval": [0.25, 0.75]},
  }
  (tmp_path / "eval.json").write_text(json.dumps(results))
  text = page(tmp_path)
  assert re.findall("<h3>(.*?)<", text) == ["easy", "hard"]
  assert "0.500 [0.250, 0.750]" in text
  assert re.search(r"<td>correct</td><td>0\.000 \[[^<]*</td><td>0\.750 \[", text)


def test_users_text_is_escaped(tmp_path):
  markup = "<script>&\ud800"
  summary = summarize(groups("cw", fields={"level": markup}), error_penalty=1)
  (tmp_path / "eval.json").write_text(json.dumps({"after": {"sets": {markup: summary}}}))
  write_lines(tmp_path / "metrics.jsonl", [{"step": 0, markup: 1}])
  sample = {"example": markup, "prompt": [{"content": markup}], "completion": markup}
  write_lines(tmp_path / "samples.jsonl", [sample | {"parts": {markup: 1.0}}])
  text = page(tmp_path)
  assert "<script" not in text and text.count("&lt;script&gt;&amp;") == 7


def test_needs_a_folder_but_no_logs(tmp_path):
  assert write_report(tmp_path) == tmp_path / "report.html"
  with pytest.raises(UserError, match="--workdir"):
    write_report(tmp_path / "absent")
