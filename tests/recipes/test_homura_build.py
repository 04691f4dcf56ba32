"""Homura's builder of budgets, and the row function that reads them."""

import json

import pytest

from rl_lm.config import changed, load_config
from rl_lm.data import read_examples
from rl_lm.errors import UserError
from rl_lm.recipes.homura.build import build, main
from rl_lm.recipes.homura.rows import Line, TimedLines
from rl_lm.recipes.homura.subtitles import Cue, aligned
from tests.helpers import needs_extra

TWENTY = "我" * 20
CHINESE = """\ufeff1\r
00:00:01,000 --> 00:00:03,000\r
<i>我该去</i>\r
{\\an8}睡觉了\r
\r
2\r
00:00:03,000 --> 00:00:04,000\r
♪ [音乐] ♪\r
\r
3\r
00:00:05,000 --> 00:00:07,500\r
- 我不知道\r
"""
ENGLISH = """1
00:00:01,100 --> 00:00:02,000
Time for

2
00:00:02,000 --> 00:00:03,200
- TOM: (yawns)
bed&#46;

3
00:01:00,000 --> 00:01:02,000
Subtitles by someone
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
  needs_extra("pysubs2")
  monkeypatch.chdir(tmp_path)
  files = {
    "zh.srt": CHINESE,
    "en.srt": ENGLISH,
    "broken.srt": ENGLISH.replace("00:00:03,200", "00:00:03"),
    "backwards.srt": ENGLISH.replace("00:00:03,200", "00:00:01,000"),
    "empty.srt": "Hello",
    "zh.txt": f"{TWENTY}\n\n我不知道\n",
    "en.txt": f"{'I do not know what to do with this old thing ' * 3}\nNothing\nI don't know\n\n",
    "short.txt": "One\n",
  }
  for name, text in files.items():
    (tmp_path / name).write_bytes(text.encode())
  return tmp_path


def ends(row):
  return pytest.approx((row["min_syllables"], row["max_syllables"]))


def test_subtitles_become_rows_that_training_reads(capsys):
  arguments = "zh.srt en.srt --languages zh en --mean_length 4 --out o"
  assert main(arguments.split(" ")) == 0
  said = capsys.readouterr().out
  assert "no speech: 1" in said and "fits their time: 1" in said and "second: 2.222" in said
  first, second = read_examples("o/*.jsonl", require_answer=False, row_function=TimedLines())
  assert Line.of(first) == (
    *("我该去 睡觉了", "Time for bed.", "", "我不知道", "zh", "en"),
    *(6, 4.8, 5.4, "json"),
  )
  assert json.loads(first.answer) == {"translated_text": "Time for bed."} and second.answer is None
  assert "from Chinese into English for dubbing. Use 5 to 5 syllables" in first.prompt
  assert second.prompt.startswith("The preceding lines:\n我该去 睡觉了\n\n")
  assert (second.fields["start_time"], second.fields["end_time"]) == (5, 7.5)


def test_a_budget_may_follow_the_clock_or_the_references():
  rows, _ = build("zh.srt", languages=["zh", "en"], mean_length=4, rate=4)
  assert ends(rows[1]) == (8, 9)  # 2.5 s at 4 a second.
  rows, report = build("zh.txt", "en.txt", languages=["zh", "en"], relative=True)
  assert report["mean length"] == 12 and report["references within budget"] == 0.5
  assert ends(rows[0]) == (24, 27)  # The references have 36 syllables for 24.
  assert ends(rows[1]) == (6 * 0.48, 6 * 1.26)
  assert rows[1]["reference"] == "I don't know" and rows[1]["preceding"] == []


def test_the_configs_band_scales_what_the_builder_measured():
  (_, row), _ = build("zh.srt", languages=["zh", "en"], mean_length=4, rate=4, band=(0.6, 0.7))
  assert ends(TimedLines(band=(0.5, 1))(row)) == (5, 10)
  assert ends(TimedLines(mean_length=3)(row)) == (6, 7)
  with pytest.raises(UserError, match="was counted by 'spoken'"):
    TimedLines(counter="pyphen")(row)


def test_the_builder_warns_of_a_band_that_teaches_nothing(capsys):
  assert main(["zh.txt", "en.txt", "--languages", "zh", "en", "--out", "o"]) == 0
  warnings = capsys.readouterr().err
  assert "warning: 50% are references too long" in warnings and "too few lines" in warnings


@pytest.mark.parametrize("context", [0, 2])
def test_no_line_is_seen_in_two_splits_whatever_the_band(context, folder):
  (folder / "film.txt").write_text("\n".join(f"我{chr(0x4E00 + n % 130)}" for n in range(200)))
  options = dict(languages=["zh", "en"], context=context)
  rows, other = (build("film.txt", band=band, **options)[0] for band in [(0.8, 0.9), (2, 3)])
  assert [row["split"] for row in rows] == [row["split"] for row in other]
  seen = {(x, r["split"]) for r in rows for x in (r["source"], *r["preceding"], *r["following"])}
  assert len(seen) == 130 and len({split for _, split in seen}) == 3
  assert len(rows[5]["preceding"]) == len(rows[5]["following"]) == context


def test_a_file_in_two_scripts_is_both_source_and_reference(folder):
  (folder / "both.srt").write_text("1\n00:00:01,000 --> 00:00:02,000\n(笑)你好\nHello\n")
  (row,), _ = build("both.srt", "both.srt", languages=["zh", "en"])
  assert (row["source"], row["reference"]) == ("你好", "Hello")


def test_a_long_credit_joins_nothing():
  lines = [Cue(str(n), 2 * n, 2 * n + 2) for n in range(5)]
  assert aligned(lines, [Cue("Sign", 0, 10), Cue("Credit", 9, 60)]) == (lines, 2)
  assert aligned([Cue("Credit", 0, 60), *lines], lines)[0][1:] == [
    cue._replace(reference=cue.text) for cue in lines
  ]


def test_cues_that_are_cut_differently_are_joined():
  sources = [Cue("a", 0, 2), Cue("b", 2, 4), Cue("c", 4, 6), Cue("d", 6, 8)]
  references = [Cue("AB", 0, 4.2), Cue("D", 5.8, 8)]
  assert aligned(sources, references) == (
    [Cue("a b", 0, 4, "AB"), Cue("c", 4, 6), Cue("d", 6, 8, "D")],
    0,
  )


@pytest.mark.parametrize(
  ("arguments", "message"),
  [
    ("zh.txt short.txt", "3 lines and short.txt has 1"),
    ("zh.txt en.srt", "Only one of"),
    ("en.txt zh.txt", "Check the order of --languages"),
    ("en.txt --languages de zh", "does not look like 'de'"),
    ("zh.srt broken.srt", "broken.srt:6: cannot read the times"),
    ("zh.srt backwards.srt", "must end after it starts"),
    ("empty.srt", "has no subtitles"),
    ("nowhere.srt", "no such file"),
    ("zh.txt --rate 4", "needs the times"),
    ("zh.txt --relative", "needs references"),
    ("zh.txt --band 0.9 0.8", "a low and a high ratio"),
    ("zh.txt --context -1", "0 or more"),
    ("zh.txt --out kept.jsonl", "does not exist yet"),
  ],
)
def test_the_builder_refuses(arguments, message, folder, capsys):
  (folder / "kept.jsonl").write_text("kept")
  assert main(["--languages", "zh", "en", "--out", "o", *arguments.split()]) == 2
  assert message in capsys.readouterr().err
  assert not (folder / "o").exists() and (folder / "kept.jsonl").read_text() == "kept"


def test_sand_glass_is_read_as_it_is():
  row = {"text_ocr_modify": TWENTY, "translation_text": "Me", "preceding_text": "前", "fenqu": "x"}
  read = TimedLines(output_format="plain")(row)
  assert ends(read) == (16, 18) and (read["answer"], read["preceding"]) == ("Me", "前")
  assert TimedLines(target_language="de")(row)["answer"] is None


def test_a_rows_own_budget_holds_unless_the_config_has_a_band(folder):
  (folder / "t.csv").write_text(f"Title\nZh,max syllables\n{TWENTY[5:]}{{most}},7\n...,3\n")
  config = changed(load_config("homura"), {"data.prompt_field": "zh"})
  options = dict(source_language="zh", target_language="en", template="{source} {most}")

  def read(**more):
    function = TimedLines(**options, **more, config=config)
    (example,) = read_examples("t.csv", require_answer=False, row_function=function)
    return example

  assert ends(read().fields) == (0, 7) and read().prompt == f"{TWENTY[5:]}{{most}} 7"
  assert ends(read(band=(0.5, 0.75)).fields) == (8, 12)


@pytest.mark.parametrize(
  ("options", "row", "message"),
  [
    ({"template": "{most}"}, {}, "lacks {source}"),
    ({"template": "{source} {mots}"}, {}, "Did you mean 'most'"),
    ({"band": (0.8,)}, {}, "a low and a high ratio"),
    ({"target_language": "de"}, {}, "its target_language is 'en'"),
    ({}, {"source_language": ""}, "Set timed_lines.source_language"),
    ({}, {"target_language": "fr"}, "not 'fr'"),
    ({}, {"min_syllables": 4.2, "max_syllables": 4.9}, "no translation fits"),
    ({}, {"max_syllables": "many"}, "must be a number"),
    ({}, {"source": {"zh": "我"}}, "must be text"),
  ],
)
def test_the_row_function_refuses(options, row, message):
  with pytest.raises(UserError, match=message):
    TimedLines(**options)({"source": "我", "source_language": "zh", "target_language": "en"} | row)
