"""The manual's Python examples. CONTRIBUTING.md says which are run."""

import ast
import inspect
import json
import pkgutil
import re
from pathlib import Path

import pytest

import rl_lm
from rl_lm.config import changed
from rl_lm.main import main
from tests.test_docs import PAGES, ROOT, SMALL, commands, users_folder, write_files  # noqa: F401


def examples(page):
  return re.findall(r"^```python\n(.*?)^```$", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def length(code):
  return sum(bool(line.strip()) for line in code.splitlines())


def metrics(workdir):
  return [json.loads(line) for line in Path(workdir, "metrics.jsonl").read_text().splitlines()]


def check_calls(code, known):
  """Adds to `known` what the code imports from rl_lm, and binds the arguments of calls to that."""
  nodes = list(ast.walk(ast.parse(code)))
  for node in nodes:
    if isinstance(node, ast.ImportFrom) and node.module.startswith("rl_lm"):
      known |= {x.name: pkgutil.resolve_name(f"{node.module}.{x.name}") for x in node.names}
  for node in nodes:
    if isinstance(node, ast.Call) and re.fullmatch(r"[\w.]+", path := ast.unparse(node.func)):
      first, *rest = path.split(".")
      if found := known.get(first):
        for name in rest:
          found = getattr(found, name)
        keywords = {word.arg: None for word in node.keywords if word.arg}
        inspect.signature(found).bind(*node.args, **keywords)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_examples_call_what_exists(page):
  known = {"rl_lm": rl_lm}
  for code in examples(page):
    check_calls(code, known)


@pytest.mark.parametrize(
  "code",
  [
    "from rl_lm.data import read_example",
    "rl_lm.fit('grpo')",
    "rl_lm.train('grpo')",
    "from rl_lm import optim\noptim.isospectral(inner, rate=1)",
  ],
)
def test_a_wrong_example_is_caught(code):
  with pytest.raises((AttributeError, TypeError)):
    check_calls(code, {"rl_lm": rl_lm})


@pytest.mark.parametrize("page", ["docs/objectives.md", "docs/trust_region_masking.md"])
def test_examples_make_an_objective(page):
  made = {}
  exec("".join(examples(page)), made)
  assert isinstance(made["objective"], rl_lm.types.Objective)


@pytest.mark.usefixtures("users_folder")
def test_six_lines_train_a_csv_with_a_reward(monkeypatch):
  flags = (flag.removeprefix("--config.").split("=") for flag in SMALL)
  small, train = {key: int(x) if x.isdigit() else x for key, x in flags}, rl_lm.train
  monkeypatch.setattr(
    rl_lm, "train", lambda config, *a, **k: train(changed(config, small), *a, **k)
  )
  Path("prompts.csv").write_text("question,keyword\nName a fruit.,a\nName a tree.,e\n")
  code = examples("docs/extending.md")[0]
  exec(code, {})
  assert length(code) == 6
  assert ["reward/mentions" in line for line in metrics("runs/mentions")] == [True, True]


@pytest.mark.usefixtures("users_folder")
def test_short_files_add_a_loss_and_a_source():
  files = write_files("docs/extending.md")
  assert len(files) == 2 and all(length(code) <= 30 for code in files.values())
  loss, source = (words[3:] for words in commands("docs/extending.md") if "grpo:tiny" in str(words))
  assert main([*loss, *source, "--config.mesh.data=1"]) == 0  # One run saves a compilation.
  lines = metrics("runs/spread")
  assert all("saturated" in line and line["prompts_seen"] for line in lines)
  assert any(line["grad_norm"] > 0 for line in lines)
