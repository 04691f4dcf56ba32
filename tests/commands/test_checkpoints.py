"""What protects a workdir: fall-backs, pruning, and refusals to overwrite or to mix runs."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy

import rl_lm
from benchmarks import kills
from rl_lm.checkpoints import arrays
from rl_lm.checkpoints.checksums import write_checksums
from rl_lm.checkpoints.export import fingerprint
from rl_lm.checkpoints.store import Checkpoint
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.commands import models
from rl_lm.errors import RunError, UserError
from rl_lm.main import main
from rl_lm.mesh import make_mesh
from tests.commands.conftest import command, read_lines, saved, snapshot


def largest(folder):
  files = (path for path in Path(folder).rglob("*") if path.is_file())
  return max(files, key=lambda path: path.stat().st_size)


def flip_a_bit(path):
  content = bytearray(path.read_bytes())
  content[len(content) // 2] ^= 1
  path.write_bytes(content)


def drop_last_line(path):
  path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))


@pytest.mark.parametrize("harm", [flip_a_bit, drop_last_line, Path.unlink])
def test_harm_to_any_file_of_a_checkpoint_is_noticed(finished, harm):
  workdir = Workdir("run")
  files = {p: content for p, content in snapshot("run/checkpoints/rl/4").items() if content}
  assert len(files) > 10
  for path, content in files.items():
    harm(path)
    assert workdir.store.newest(workdir.store.all()).name == "rl/2", path
    path.write_bytes(content)
  assert workdir.store.newest(workdir.store.all()).name == "rl/4"


def test_an_attachment_is_checked_like_the_rest(tmp_path):
  store, trees = Workdir(tmp_path).store, {"model": {"weights": jax.device_put(np.ones(2))}}
  record = {"step": 1, "best": {"step": None}}
  store.save("rl", trees, record, keep=1, attachments={"queue": b"rows"}).result()
  (checkpoint,) = store.all()
  assert checkpoint.attachment("queue") == b"rows" and not checkpoint.damage()
  flip_a_bit(checkpoint.path / "attachments/queue")
  assert "attachments/queue has changed" in checkpoint.damage()


def test_the_exports_fingerprint_sees_every_bit_and_place_but_no_layout():
  weights, mesh = np.arange(96, dtype=np.float32).reshape(2, 4, 12), make_mesh(1, 2, 2)
  layouts = [jax.P(), jax.P("fsdp"), jax.P(None, "tensor", "fsdp")]
  placed = (jax.device_put(weights, jax.NamedSharding(mesh, layout)) for layout in layouts)
  assert set(map(fingerprint, placed)) == {fingerprint(weights)}
  others = [weights, -weights, *(np.flip(weights, axis) for axis in range(3))]
  for bit in range(32):
    others.append(weights.copy())
    others[-1].view(np.uint32).flat[3 * bit] ^= np.uint32(1 << bit)
  assert len(set(map(fingerprint, others))) == len(others)


def test_a_damaged_checkpoint_is_kept_and_the_run_falls_back(finished, caplog, capsys):
  flip_a_bit(largest("run/checkpoints/rl/4/arrays/policy.params"))
  assert main(command("--mode=export")) == 0
  assert "rl/2 is exported" in capsys.readouterr().out and saved() == ["2", "4"]
  caplog.clear()
  assert main(command()) == 0
  assert "rl/4 is damaged" in caplog.text and "Falling back to rl/2" in caplog.text
  assert saved() == ["2", "4", "4.damaged-1"]
  kept = ("checkpoints/rl/4.damaged-1/", "exports/", "evaluations/replaced-")
  found = kills.differences(Path("run"), Path("whole"))
  assert [name for name in found if not name.startswith(kept)] == []


def test_with_no_sound_checkpoint_nothing_changes(finished, capsys):
  for step in saved():
    largest(f"run/checkpoints/rl/{step}").unlink()
  before = snapshot("run")
  assert main(command()) == 2
  assert "no other to fall back to" in capsys.readouterr().err and snapshot("run") == before


@pytest.mark.parametrize(
  ("name", "harm", "named"),
  [
    ("checkpoints/model_card/tokenizer.json", flip_a_bit, "tokenizer.json has changed"),
    ("checkpoints/run.json", drop_last_line, "Cannot read"),
    ("checkpoints/run.json", lambda path: path.write_text('{"format": 2}'), "Upgrade rl_lm"),
    ("checkpoints/rl/4", shutil.rmtree, "rl/4 is gone"),
    ("checkpoints/rl", shutil.rmtree, "would overwrite"),
    ("checkpoints", shutil.rmtree, "would overwrite"),
  ],
)
def test_other_harm_is_named(finished, name, harm, named, capsys):
  harm(Path("run", name))
  before = snapshot("run")
  assert main(command()) == 2
  assert named in capsys.readouterr().err and snapshot("run") == before


def test_a_checkpoint_of_a_later_format_is_refused(finished, capsys):
  folder = Path("run/checkpoints/rl/4")
  (folder / "record.json").write_text('{"format": 2}')
  (folder / "SHA256SUMS").unlink()
  write_checksums(folder)
  assert main(command()) == 2
  assert "has format 2" in capsys.readouterr().err and saved() == ["2", "4"]


@pytest.mark.parametrize(
  ("keys", "named"),
  [
    ({"seed": 1}, "seed was 0 and is now 1"),
    ({"optimizer__learning_rate": 0.5}, "optimizer.learning_rate was 0.01 and is now 0.5"),
    ({"rl__steps": 3}, "has reached step 4"),
    ({"model__name": "run/hf"}, "would overwrite it"),
    ({"data__train": "run/samples.jsonl"}, "would overwrite it"),
  ],
)
def test_a_changed_config_is_refused(finished, keys, named, capsys):
  before = snapshot("run")
  assert main(command(**keys)) == 2
  assert named in capsys.readouterr().err and snapshot("run") == before


@pytest.mark.parametrize(
  ("name", "old", "new", "named"),
  [
    ("train.jsonl", "1+1", "1+2", "data.train was '6 rows"),
    ("test.jsonl", "14", "15", "data.eval was '3 rows"),
    ("run/config.json", '"seed": 0', '"seed": 1', "seed was 0"),
  ],
)
def test_a_changed_file_is_refused(finished, name, old, new, named, capsys):
  Path(name).write_text(Path(name).read_text().replace(old, new))
  assert main(command("--config=run/config.json")) == 2
  assert named in capsys.readouterr().err


@pytest.mark.parametrize("mode", ["train", "export"])
@pytest.mark.parametrize("place", ["run", "run/hf.partial"])
def test_an_input_model_in_the_workdir_is_safe(project, mode, place, capsys):
  shutil.copytree("whole/hf", place)
  before = snapshot("run")
  assert main(command(f"--mode={mode}", model__name=place)) == 2
  assert "would overwrite it" in capsys.readouterr().err and snapshot("run") == before


def test_a_finished_run_is_left_alone(project):
  def stamps():
    return {path: path.stat().st_mtime_ns for path in snapshot("whole")}

  before = stamps()
  assert main(command("--workdir=whole")) == 0
  assert stamps() == before


def test_forgetting_a_flag_deletes_no_checkpoint(finished, capsys):
  assert main(command(rl__steps=8, checkpoint__keep=9)) == 0
  assert main(command(rl__steps=8)) == 2
  assert "checkpoint.keep was 9" in capsys.readouterr().err and saved() == ["2", "4", "6", "8"]


def test_a_longer_run_keeps_the_old_results_and_the_best_checkpoint(finished, capsys):
  finished.reward = lambda step, completions, **_: [100.0 * (step in (5, 6))] * len(completions)
  assert main(command(rl__steps=12)) == 0
  assert saved() == ["10", "12", "6"]
  assert [line["step"] for line in read_lines(Path("run/metrics.jsonl"))] == list(range(1, 13))
  old = Path("whole/hf/model.safetensors").read_bytes()
  assert Path("run/exports/rl-4-float32-1/model.safetensors").read_bytes() == old
  assert Path("run/hf/model.safetensors").read_bytes() != old
  replaced = Path("run/evaluations/replaced-eval-1.json")
  assert replaced.read_bytes() == Path("whole/eval.json").read_bytes()

  assert main(["--workdir=run", "--mode=export", "--checkpoint=best"]) == 0
  assert json.loads(Path("run/hf/rl_lm.json").read_text())["source"] == "rl/6"
  assert main(["--workdir=run", "--mode=export", "--checkpoint=rl/8"]) == 2
  assert "best, rl/10, rl/12, rl/6" in capsys.readouterr().err


def test_a_checkpoint_is_not_bound_to_its_devices(finished):
  trained = {}

  def keep(run):
    assert len(run.params["policy"]["embed"]["embedding"].devices()) == 4
    moments = optax.tree.get(run.optimizer_states["policy"], "nu")
    layouts = jax.tree.map(lambda x: x.sharding, [moments, run.params["policy"]])
    assert layouts[0] == layouts[1]
    trained.update(jax.tree.map(np.array, run.params))

  finished.hook = keep
  Path("run/evaluations/test-0.json").unlink()
  assert main(command(rl__steps=5, mesh__fsdp=2, mesh__tensor=2)) == 0
  assert list(json.loads(Path("run/eval.json").read_text())) == ["after"]
  config, workdir = rl_lm.load_config("base.json"), Workdir("run")
  for config.mesh.fsdp in (1, 2):
    abstract = {"policy.params": models.open_model(config, workdir)[1].abstract_params}
    loaded = workdir.store.newest(workdir.store.all()).load(abstract)["policy.params"]
    assert {len(leaf.devices()) for leaf in jax.tree.leaves(loaded)} == {config.mesh.fsdp}
    jax.tree.map(np.testing.assert_array_equal, loaded, trained["policy"])
  shutil.rmtree("run/hf")
  assert main(command("--mode=export")) == 0
  weights = safetensors.numpy.load_file("run/hf/model.safetensors")
  expected = trained["policy"]["embed"]["embedding"]
  np.testing.assert_array_equal(weights["model.embed_tokens.weight"], expected)


def test_a_workdirs_code_never_runs_unasked(finished, capsys, monkeypatch):
  Path("run/trap.py").write_text("open('sprung', 'w')")
  config, trap = rl_lm.load_config("run/config.json"), "run/trap.py:f"
  config.recipe = config.advantage.name = config.objective.name = config.optimizer.name = trap
  config.reward.update(name=trap, checker=trap)
  config.rollout.update(source=trap, environment=trap, collector=trap)
  config.rl.update(hooks=(trap,), annotators=(trap,))
  Path("run/config.json").write_text(json.dumps(config.to_dict()))
  for name in ("load", "loads", "Unpickler"):
    monkeypatch.setattr(f"pickle.{name}", None)

  for mode in ("eval", "sample"):
    assert main(["--workdir=run", f"--mode={mode}"]) == 2
    assert "never runs unasked" in capsys.readouterr().err
  for mode in ("export", "report"):
    assert main(["--workdir=run", f"--mode={mode}"]) == 0
  own = ["reward.name=binary", "reward.checker=exact", "rollout.environment="]
  assert main(["--workdir=run", "--mode=eval", *(f"--config.{key}" for key in own)]) == 0
  assert not Path("sprung").exists()
  assert main(["--workdir=run", "--mode=eval", "--config=run/config.json"]) == 2
  assert Path("sprung").exists()


def test_a_failed_load_names_its_cause(tmp_path):
  tree = {"w": jax.device_put(np.ones(2**16, np.float32))}
  arrays.save(tmp_path / "arrays", {"policy": tree})
  with pytest.raises(UserError, match=r"does not fit.*Orbax says: Requested shape: \(3,\)"):
    Checkpoint(tmp_path).load({"policy": {"w": jax.device_put(np.ones(3, np.float32))}})
  largest(tmp_path).write_bytes(b"")  # As a fault after the checksums were compared would.
  with pytest.raises(RunError, match=r"(?s)Cannot read .*OUT_OF_RANGE.*Try again"):
    Checkpoint(tmp_path).load({"policy": tree})
