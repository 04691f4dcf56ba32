"""The manual's commands, links and results. CONTRIBUTING.md says how far each command is run.

No line of a page reaches a shell.
"""

import ast
import functools
import inspect
import json
import re
import shlex
import shutil
import socket
from pathlib import Path

import pytest

from rl_lm.command_line import parse
from rl_lm.commands import names, resolve
from rl_lm.commands.cascade_methods import METHODS as CASCADES
from rl_lm.commands.plan.hardware import read_topology
from rl_lm.config import SEAM_KEYS, flatten
from rl_lm.errors import UserError
from rl_lm.judge_options import judge_section
from rl_lm.main import main
from rl_lm.merging.methods import make_merger
from rl_lm.rewards.weighted import OUTCOME_REWARDS
from tests.commands.conftest import write_rows

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", "CONTRIBUTING.md", *sorted(f"docs/{p.name}" for p in ROOT.glob("docs/*.md"))]

# What stands in for the parts of a command that a reader fills in, as regular expressions.
PLACEHOLDERS = {
  r"\[--.*\]|(?<= )\.\.\.(?= |$)": "",
  r"(?<=--config=)(NAME_OR_FILE|NAME|DIR/config\.json)|\bCONFIG( \[KEY=VALUE \.\.\.\])?": "grpo",
  r"--config\.KEY=VALUE": "--config.seed=1",
  r"\bSTUDY\b": "family",
  r"(?<=url=)URL": "http://localhost:8000/v1",
  r"gs://": "bucket/",  # Even to look at such a path would ask for credentials.
}
USERS_FILES = {
  "my_config.py": "import rl_lm\nget_config = lambda: rl_lm.load_config('grpo')",
  "my.py": "def brevity(completions, target=0): ...\ndef unclipped(*arguments): ...",
  "file.py": "def function(completions): ...",
}
# Flags on their own are added to the config of their page's first command, or else to these.
FLAGS_GO_WITH = {"--config.cispo.cap=3": "cispo"}
PASSES_OPTIONS_TO = dict.fromkeys(
  ("knockout", "select_pairs"), "rl_lm.recipes.openrm.judge:SearchingJudge"
)
OTHERS_PROGRAMS = ("apt-get", "export", "git", "head", "jupyter", "uv", "venv", "wandb")

_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
_INDENTED = re.compile(r"(?<=\n\n)(?: {4}.*\n)+")
_SPAN = re.compile(r"`([^`]+)`")
_COMMAND = re.compile(r"\s*((python|pytest|pip|make|\./launch_tpu\.sh) \S|(--\S+ )*--config\S*=)")


@functools.cache
def prose(page):
  return _FENCED.sub("", (ROOT / page).read_text())


def commands(page):
  """Returns the words of each command: those of code blocks, and then those within sentences."""
  text = (ROOT / page).read_text()
  blocks = [code for kind, code in _FENCED.findall(text) if kind in ("sh", "bash", "shell")]
  others = [*_INDENTED.findall(prose(page)), *_SPAN.findall(prose(page).replace("\n", " "))]
  return [words for code in [*blocks, *filter(_COMMAND.match, others)] for words in split(code)]


def write_files(page):
  """Saves and returns the Python examples whose first line names their file."""
  blocks = (code for _, code in _FENCED.findall((ROOT / page).read_text()))
  files = {name[1]: code for code in blocks if (name := re.match(r"# (\w+\.py)\n", code))}
  for name, code in files.items():
    Path(name).write_text(code)
  return files


def split(code):
  """Reads as much of the shell's syntax as the manual uses."""
  variables, line = {}, ""
  for part in code.replace("\\\n", " ").splitlines():
    line += f" {part}"
    for pattern, value in PLACEHOLDERS.items():
      line = re.sub(pattern, value, line)
    try:
      words, line = shlex.split(line, comments=True), ""
    except ValueError:  # A quotation goes on in the next line.
      continue
    if len(words) == 1 and (assigned := re.fullmatch(r"(\w+)=(.*)", words[0])):
      variables[f"${assigned[1]}"] = assigned[2].split()
      continue
    command = []
    for word in [*words, "&&"]:
      if word != "&&":
        command += variables[word] if re.fullmatch(r"\$\w+", word) else [word]
      elif command:
        yield command[: next((i for i, w in enumerate(command) if w.startswith(">")), None)]
        command = []
  assert not line, f"A quotation is not closed: {line}"


class Reader:
  """Checks a page's commands in order, so that one may use the workdir of another."""

  def __init__(self):
    self.config = None

  def check(self, words):
    program, *rest = words
    match Path(program).name, rest:
      case ("nohup" | "srun", _) | ("uv", ["pip", *_]):
        self.check(rest)
      case "python", ["-m", "rl_lm.main", *flags]:
        self.config = self.config or next((f for f in flags if f.startswith("--config=")), None)
        check_flags(flags)
      case "python", ["-m", "benchmarks.gsm8k_check", _, folder, *settings]:
        keys = [f"--config.{word}" for word in settings if "=" in word]
        for name in (word for word in settings if "=" not in word):
          check_flags([f"--config={name}", f"--workdir={folder}/{name}", *keys])
      case "python", ["-m", module, *arguments] if module.startswith(("benchmarks.", "rl_lm.")):
        check_script(module, arguments)
      case "python", ["-m", *module]:
        self.check(module)
      case "launch_tpu.sh", [action, *arguments]:
        usage = (ROOT / "launch_tpu.sh").read_text()
        assert re.search(rf"^  {action} ", usage, re.MULTILINE)
        options, flags = cut(arguments)
        assert all(re.search(rf"^ +{option}(=\*)?\)", usage, re.MULTILINE) for option in options)
        if flags:
          check_flags(flags)
      case "make", targets:
        assert set(targets) <= set(re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.M))
      case "pip", ["install", *packages]:
        for extras in re.findall(r"(?<!\S)\.\[(.*?)\]", " ".join(packages)):
          assert set(extras.split(",")) <= declared_extras()
      case "pytest", arguments:
        assert all((ROOT / word).exists() for word in arguments if word.startswith("tests"))
      case _ if program.startswith("--"):
        name = FLAGS_GO_WITH.get(program)
        check_flags([f"--config={name}" if name else self.config or "--config=grpo", *words])
      case name, _:
        assert name in OTHERS_PROGRAMS, "Teach tests/test_docs.py to check this program."


def cut(arguments):
  """Returns the names of a script's own options, and the words that it passes on after `--`."""
  end = arguments.index("--") if "--" in arguments else len(arguments)
  own = [word.partition("=")[0] for word in arguments[:end] if word.startswith("--")]
  return own, arguments[end + 1 :]


def check_script(module, arguments):
  path = ROOT / module.replace(".", "/")
  source = (path / "__main__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
  assert '__name__ == "__main__"' in source
  for option in cut(arguments)[0]:
    assert re.search(rf'"(--)?{option[2:]}"', source), f"{module} has no option {option}."


def declared_extras():
  nodes = ast.walk(ast.parse((ROOT / "setup.py").read_text()))
  (extras,) = (node.value for node in nodes if getattr(node, "arg", "") == "extras_require")
  return {key.value for key in extras.keys}


def check_flags(flags):
  """Does what `rl_lm.main` does before it opens data, a model or a server."""
  has_workdir = any(flag.startswith("--workdir=") for flag in flags)
  needs_none = any(flag.startswith("--models=") for flag in flags)
  command = parse(flags if has_workdir or needs_none else ["--workdir=unnamed", *flags], "")
  for config in (command.config, *command.arguments.get("arms", {}).values()):
    check_seams(config, flags)
  method = command.arguments.get("method")
  if command.mode == "merge":
    known = ("base", "experts", "method")
    make_merger(method or "iso", {k: v for k, v in command.arguments.items() if k not in known})
  assert command.mode != "cascade" or method in (None, *CASCADES)
  if topology := command.arguments.get("topology"):
    read_topology(topology)
  if has_workdir and command.mode in ("train", "frontier"):  # All that later modes parse of a run.
    folder = Path(command.workdir.lstrip("/"))
    (folder / "checkpoints").mkdir(parents=True, exist_ok=True)
    (folder / "checkpoints/run.json").touch()
    (folder / "config.json").write_text(json.dumps(command.config.to_dict()))


def check_seams(config, flags):
  """Imports each seam and checks its options. To build one might load a model or call a server."""
  settings = dict(flatten(config))
  for key in SEAM_KEYS:
    value, is_reward = settings.get(key) or "", key in ("reward.name", "best_of_n.scorer")
    for term in value if isinstance(value, tuple) else names.listed(value):
      name = term.rpartition("*")[2]
      if (is_reward and name in (*OUTCOME_REWARDS, "likelihood")) or name == "policy":
        continue
      under = "reward.name" if is_reward else key
      names.maker(config, under, name)
      # A class with `**options` takes any name, and refuses a wrong one only as it is built.
      reader = names.find(under, PASSES_OPTIONS_TO.get(name, name))
      known = {*inspect.signature(reader).parameters, *judge_section()}
      for option in re.findall(rf"--config\.{re.escape(name)}\.(\w+)=", " ".join(flags)):
        assert option in known or f"{name}.{option}" in shipped_keys(flags), (name, option)
  resolve.objective_of(config)
  resolve.optimizer_of("optimizer", config.optimizer, 1)


def shipped_keys(flags):
  named = [flag for flag in flags if flag.startswith("--config=")]
  return dict(flatten(parse([*named, "--workdir=unnamed"], "").config))


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("A check used the network."))
  for name, code in USERS_FILES.items():
    Path(name).write_text(code)


@pytest.mark.parametrize("page", PAGES)
def test_commands_are_accepted(page, users_folder):
  reader, found = Reader(), commands(page)
  write_files(page)
  for words in found:
    try:
      reader.check(words)
    except Exception as error:
      error.add_note(f"In {page}: {shlex.join(words)}")
      raise
  for module in ("rl_lm.main", "benchmarks."):  # None is hidden by the way that it is written.
    written = (ROOT / page).read_text().count(f"-m {module}")
    assert sum(f"-m {module}" in " ".join(words) for words in found) == written


@pytest.mark.parametrize(
  "line",
  [
    "python -m rl_lm.main --config=grpo --work_dir=a",
    "python -m rl_lm.main --config=grpo3",
    "python -m rl_lm.main --config=grpo \\\n --config.rl.step=1",
    "x='--config.rollout.collector=dynamic'\npython -m rl_lm.main --config=grpo $x",
    "--config=dapo --config.dynamic_sampling.round=1",
    "--config.eval.collector=best_of_n --config.best_of_n.scorer=knockout --config.knockout.ran=a",
    "python -m benchmarks.studies.missing a",
    "python -m benchmarks.kills --job=4",
    "./launch_tpu.sh start pod --spotty",
    "make test && make tests",
    "pip install '.[missing]'",
  ],
)
def test_a_wrong_command_is_caught(line, users_folder):
  found = list(split(line))
  with pytest.raises((AssertionError, FileNotFoundError, UserError)):
    for words in found:
      Reader().check(words)


# Later flags win, so these shrink any command.
SMALL = shlex.split(
  "--config.rl.steps=2 --config.rl.microbatch_tokens=128 --config.rollout.max_new_tokens=4 "
  "--config.rollout.prompts_per_step=2 --config.rollout.group_size=2 --config.mesh.data=1 "
  "--config.model.name=scratch --config.model.scratch.layers=1 --config.model.scratch.width=16 "
  "--config.model.scratch.heads=2"
)


def run(page, having, *more):
  """Runs the page's first command that has these words."""
  lines = (words[3:] for words in commands(page) if words[1:3] == ["-m", "rl_lm.main"])
  flags = next(words for words in lines if set(having.split()) <= set(words))
  assert main([*flags, *more]) == 0


def test_the_main_commands_run_to_the_end(users_folder, capsys):
  row = json.loads(re.search(r"`(\{.*?\})`", prose("README.md"))[1])
  for name, numbers in (("train", "1234"), ("test", "56")):
    rows = (row | {"question": row["question"].replace("6", n)} for n in numbers)
    write_rows(Path(f"{name}.jsonl"), rows)

  run("README.md", "--config=grpo", *SMALL)
  assert len(Path("runs/grpo/metrics.jsonl").read_text().splitlines()) == 2
  assert json.loads(Path("runs/grpo/eval.json").read_text())["after"]["examples"] == 2

  capsys.readouterr()  # From here on, that run stands in for any model or run that is needed.
  run("docs/ilql.md", "--mode=sample --config=grpo", *SMALL, "--config.model.name=runs/grpo/hf")
  assert len(capsys.readouterr().out.splitlines()) == 4 * 4

  pairs = ({"prompt": f"{n}?", "chosen": "y", "rejected": "n"} for n in range(20))
  write_rows(Path("pairs.jsonl"), pairs)
  run("docs/preferences.md", "--config=dpo", *SMALL)
  assert Path("runs/dpo/hf/model.safetensors").exists()

  for name in ("a", "b", "maths", "code"):
    shutil.copytree("runs/grpo", f"runs/{name}")
  run("docs/report.md", "--workdir=runs/both")
  run("docs/merging.md", "--mode=merge", "--base=runs/grpo/hf")
  run("docs/merging.md", "--mode=diagnose", "--base=runs/grpo/hf")
  for made in ("both/report.html", "merged/hf/model.safetensors", "compared/diagnostics.json"):
    assert Path("runs", made).exists()


def links(page):
  """Yields the file and the anchor of each relative link."""
  for target in re.findall(r"\]\(([^)\s]+)\)", _SPAN.sub("", _INDENTED.sub("", prose(page)))):
    if "://" not in target:
      path, _, anchor = target.partition("#")
      yield ((ROOT / page).parent / path).resolve() if path else ROOT / page, anchor


def anchors(path):
  """Returns the names that GitHub gives to the headings."""
  found = []
  for heading in re.findall(r"^#+ (.*)", prose(path), re.MULTILINE):
    name = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    found.append(next(n for n in (name, *(f"{name}-{i}" for i in range(1, 9))) if n not in found))
  return found


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
  for path, anchor in links(page):
    assert path.exists(), f"{page} links to {path}."
    assert not anchor or anchor in anchors(path), f"{page} links to {path.name}#{anchor}."


def test_every_page_is_two_links_from_the_readme_at_most():
  near = {path for path, _ in links("README.md") if path.suffix == ".md"}
  reached = near | {path for page in near for path, _ in links(page)}
  assert {ROOT / page for page in PAGES[1:]} <= reached


def test_the_results_are_those_of_the_methods_own_pages():
  rows = re.findall(r"^\| \[.*?\]\((\w+\.md).*?\) \| `(\w+)`(.*)", prose("docs/results.md"), re.M)
  assert rows
  for page, study, cells in rows:
    text = (ROOT / "docs" / page).read_text()
    assert f"benchmarks.studies.{study} " in text
    for figure in re.findall(r"[\d.]+%? ± [\d.]*\d|\d+\.\d+", cells):
      assert re.search(rf"(?<![\d.]){re.escape(figure)}(?!\d)", text), f"{page} lacks {figure}."
