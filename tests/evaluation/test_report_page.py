"""The page in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from rl_lm.evaluation.report import write_report
from tests.evaluation.workdirs import sample, write_run

MARKUP = (
  "\"'></script></style></title></svg><script>document.body.dataset.ran=1</script>"
  "<img src=x onerror=document.body.dataset.ran=1>&amp;<!--<script>"
)
FLAGS = (
  "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
  "--disable-component-update --disable-sync --disable-dev-shm-usage --dump-dom"
)
# Uses the page, and leaves what it saw as the body's text.
DRIVER = """<script>addEventListener("load", () => {
  const texts = (selector) => all(selector).map((element) => element.textContent);
  const choose = (id, value) => {
    byId(id).value = value;
    byId(id).dispatchEvent(new Event("input", {bubbles: true}));
    return texts(".own pre");
  };
  const seen = {first: texts(".own pre").length};
  byId("more").click();
  seen.more = texts(".own pre").length;
  seen.filtered = [
    choose("run", "plain"), choose("outcome", "wrong"), choose("step", "4"), choose("run", ""),
  ];
  seen.about = all(".about").at(-1).innerText.split("\\n");
  choose("outcome", ""), choose("step", ""), choose("text", "ONERROR");
  seen.turns = texts(".turn").slice(-5);
  seen.evaluated = choose("source", "test");
  legend[0].click();
  const chart = all(".chart")[0], box = chart.getBoundingClientRect();
  chart.dispatchEvent(new PointerEvent("pointermove", {clientX: box.right, clientY: box.top}));
  const places = "h1,dd,#legend *,figcaption,h3,.levels span,th,td,option".split(",");
  seen.texts = Object.fromEntries([...places, ".about small", "#tip *"].map((s) => [s, texts(s)]));
  seen.elements = [all("img").length, all("script").length, document.body.dataset.ran ?? null];
  document.body.textContent = JSON.stringify(seen);
});</script>"""


@pytest.fixture(scope="module")
def page(tmp_path_factory):
  folder = tmp_path_factory.mktemp("page")
  outcomes = ("wrong", "correct")
  samples = [sample(s, completion=f"c{s}", outcome=outcomes[s % 2]) for s in range(1, 13)]
  config = {"model": {"name": MARKUP}}
  plain = write_run(folder / "plain", [{"step": 1, "reward": 0}], samples, config=config)
  chat = [{"role": MARKUP, "content": MARKUP}, {"role": "user", "content": [{"text": "a\ud800"}]}]
  fields = dict.fromkeys(("completion", "example", "answer", "error", "outcome"), MARKUP)
  marked = sample(prompt=chat, parts={MARKUP: float("nan")}, **fields)
  summary = {"score": 1.0, MARKUP: 1, "by_level": {MARKUP: {"correct": 1.0}}}
  other = write_run(
    folder / "other",
    [{"step": 1, "reward": 0, MARKUP: 1}, {"step": 2, "reward": 0.5}],
    [marked, *[sample(4, completion="other", outcome="wrong", parts={"style": 0.25})] * 3],
    config=config | {MARKUP: MARKUP},
    eval={"after": {"sets": {MARKUP: summary, "second": summary}}},
    evaluations__test_2={"samples": {MARKUP: [[sample(completion=MARKUP)]]}},
    evaluations__spectra_0={MARKUP: [2, 1]},
  )
  path = write_report(folder / "<img src=x>", {"plain": plain, MARKUP: other})
  return path.read_text(encoding="utf-8")


def rendered(text, folder):
  if not (chromium := shutil.which("chromium")):
    pytest.skip("chromium is not installed")
  (path := folder / "page.html").write_text(text, encoding="utf-8")
  flags = [*FLAGS.split(), "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={folder}"]
  flags += ["--no-sandbox"] if os.geteuid() == 0 else []  # It refuses root otherwise.
  done = subprocess.run([chromium, *flags, path.as_uri()], capture_output=True, timeout=120)
  assert done.returncode == 0, done.stderr
  return done.stdout.decode()


def test_the_filters_work_and_markup_stays_text_even_without_the_policy(page, tmp_path):
  unguarded, count = re.subn('<meta http-equiv="Content-Security-Policy"[^>]*>', "", page)
  body = re.search("<body[^>]*>(.*)</body>", rendered(unguarded + DRIVER, tmp_path), re.DOTALL)
  seen = json.loads(html.unescape(body[1]))
  assert count == 1 and seen["elements"] == [0, 3, None]
  assert (seen["first"], seen["more"]) == (10, 15)
  assert seen["filtered"][1:] == [["c12", "c10", "c8", "c6", "c4", "c2"], ["c4"], ["c4", "other"]]
  assert "other" not in seen["filtered"][0] and seen["evaluated"] == [MARKUP]
  assert seen["about"][:4] == ["wrong", "\N{MULTIPLICATION SIGN} 3", "reward 1", "style 0.25"]
  roles = (f"{role}{MARKUP}" for role in ("completion", "answer", "error"))
  assert seen["turns"] == [MARKUP * 2, "usera?", *roles]
  assert seen["texts"].pop("h1") == ["<img src=x>"]
  assert seen["texts"].pop("#tip *")[0::3] == [f"≈ 0.5 step 2 {MARKUP}"]  # `plain` is hidden.
  assert [s for s, texts in seen["texts"].items() if MARKUP not in texts] == []


def test_the_policy_runs_our_script_and_no_other(page, tmp_path):
  dom = rendered(page + "<script>document.body.dataset.ran=1</script>", tmp_path)
  assert "<body>" in dom and dom.count('<article class="card">') == 10
