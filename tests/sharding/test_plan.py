import importlib.util
import json
import math
import os
import re
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from rl_lm import mesh as meshes
from rl_lm.commands.plan import hardware, measure
from rl_lm.commands.plan.advice import advise
from rl_lm.commands.plan.describe import describe_run
from rl_lm.commands.plan.gathers import find_gathers
from rl_lm.commands.plan.measure import Measured
from rl_lm.config import load_config
from rl_lm.main import main
from rl_lm.model.decoder import Decoder
from rl_lm.model.presets import PRESETS, architecture_of
from rl_lm.programs import Program, device_bytes
from tests.helpers import tiny_card, tiny_decoder

SMALL = dict(vocab_size=1000, num_hidden_layers=3, num_key_value_heads=2)


def small_flags(folder, **changes):
  """The 8B config on a small model, of which the folder holds only the config.json."""
  (folder / "config.json").write_text(json.dumps({**tiny_card().config, **SMALL, **changes}))
  keys = {"model.name": folder, "mesh.data": 2, "mesh.fsdp": 2, "mesh.tensor": 2}
  keys |= {"rollout.max_prompt_tokens": 100, "rollout.max_new_tokens": 300, "rollout.max_rows": 48}
  keys |= {"rl.microbatch_tokens": 512}
  return ["--config=qwen3_8b_iso", "--mode=plan", *(f"--config.{k}={v}" for k, v in keys.items())]


def test_no_program_of_a_sharded_run_gathers_and_one_that_is_too_large_is_named(
  tmp_path, capsys, monkeypatch
):
  monkeypatch.setattr(meshes, "device_memory", lambda device: 2**20)
  compiled = {}

  def keeping(hlo, program, arch):
    compiled[program.name] = hlo
    return find_gathers(hlo, program, arch)

  monkeypatch.setattr(measure, "find_gathers", keeping)
  assert main([*small_flags(tmp_path), "--topology=local"]) == 1
  out = capsys.readouterr().out
  for name in ("start the optimizer", "prefill", "decode", "log-probs", "gradient", "update"):
    assert re.search(rf"^{name} +\d", out, re.MULTILINE)
  assert "keeps 1/2 of the weights" in out and "Nothing else gathers" in out, out
  assert "all-to-all" in compiled["start the optimizer"]  # ISO's matrices are dealt out.
  assert "It does not fit" in out and "times the chips" in out
  # The learner gathers each layer's MLP kernels in turn. The sampler has them already.
  kernel = re.compile(r"\[(1,)?32,64\]\S* all-gather")
  assert kernel.search(compiled["gradient"]) and not kernel.search(compiled["decode"])


@pytest.mark.parametrize(
  ("layout", "fault", "expected"),
  [
    ((2, 2, 2), None, None),
    ((2, 2, 2), "stack", r"every layer of a stack such as layers/up_proj/kernel: \[3, 32, 128\]"),
    ((2, 2, 2), "fsdp", r"every layer of a stack such as layers/up_proj/kernel: \[3, 32, 64\]"),
    ((2, 2, 2), "logits", r"the whole vocabulary"),
    ((2, 4, 1), None, None),
    ((2, 4, 1), "logits", r"the logits of every row"),
  ],
)
def test_the_check_finds_a_gather(layout, fault, expected):
  mesh, decoder = meshes.make_mesh(*layout), tiny_decoder(**SMALL)
  params = meshes.abstract_weights(mesh, decoder.abstract_params())
  params = {"embed": params["embed"], "layers": {"up_proj": params["layers"]["up_proj"]}}
  hidden = jax.ShapeDtypeStruct(
    (48, 32), jnp.float32, sharding=meshes.sharding(mesh, [48], [meshes.ROWS])
  )

  @jax.jit
  def function(params, hidden):
    stack = params["layers"]["up_proj"]["kernel"]
    if fault in ("stack", "fsdp"):
      stack = meshes.constrain(mesh, stack, *[None, None, "tensor"] * (fault == "fsdp"))
    logits = hidden @ meshes.constrain(mesh, params["embed"]["embedding"], "tensor").T
    return stack, meshes.constrain(mesh, logits, *[meshes.ROWS, "tensor"] * (fault != "logits"))

  program = Program("test", function, (params, hidden), positions=48)
  found = find_gathers(function.lower(params, hidden).compile().as_text(), program, decoder.arch)
  assert re.search(expected, " ".join(found)) if expected else not found


@pytest.fixture(scope="module")
def real():
  """The real config, described for eight devices and not compiled."""
  config = load_config("qwen3_8b_iso")
  config.mesh.fsdp = 2
  run, programs = describe_run(config, jax.devices())
  return config, run, {program.name: program for program in programs}


def test_each_phase_counts_what_stays_on_the_chip(real):
  def gigabytes(name):
    return {
      k: round(8 * device_bytes(x) / 1e9, 1)
      for k, x in Measured(real[2][name], 0, 0).parts.items()
      if x
    }

  # By hand: 8.19e9 weights of which 6.95e9 are kernels, with 10.04e9 numbers in their frames.
  state = {"policy": 32.8, "reference": 32.8, "optimizer state": pytest.approx(158.3, abs=0.2)}
  assert gigabytes("gradient") == gigabytes("update") == state | {"gradient": 32.8}
  # Two copies in bfloat16, and 147,456 bytes for each of 512 x 8192 and 86 x 1024 tokens.
  caches = {"response cache": 618.5, "prefix cache": 13.0}
  assert gigabytes("decode") == state | caches | {"sampler's weights": 32.8}


def test_advice_follows_the_program_that_does_not_fit(real):
  config, run, programs = real

  def advice(name, limit):
    held = device_bytes(list(programs[name].held.values()))
    return " ".join(advise(config, run, [Measured(programs[name], held, held + 10**9)], limit))

  # 32.1 GB stay, and 512 rows take 78.9 GB and 1 GB to work in.
  assert "rollout.max_rows to about 178." in advice("decode", 60 * 10**9)
  assert "max_rows" not in advice("decode", 30 * 10**9) + advice("gradient", 30 * 10**9)
  assert "microbatch_tokens, as far as 9216" in advice("gradient", 30 * 10**9)
  assert "at least 4 times the chips" in advice("update", 10**10)


@pytest.mark.parametrize(
  ("size", "billions", "without_embeddings"),
  [("0.6B", 0.6, 0.44), ("1.7B", 1.7, 1.4), ("4B", 4.0, 3.6), ("8B", 8.2, 6.95)],
)
def test_presets_have_the_published_parameter_counts(size, billions, without_embeddings):
  params = Decoder(architecture_of(f"Qwen/Qwen3-{size}")).abstract_params()
  total, layers = (
    sum(x.size for x in jax.tree.leaves(t)) / 1e9 for t in (params, params["layers"])
  )
  assert round(total, 1) == billions
  assert round(layers, len(str(without_embeddings)) - 2) == without_embeddings


@pytest.mark.parametrize("name", ["qwen3_8b_iso", "qwen3_1_7b_hesitation", "gsm8k"])
def test_a_real_config_names_a_preset_and_fills_its_hardware(name):
  config = load_config(name)
  assert config.model.name in PRESETS
  if (mesh := config.mesh).topology != "local":
    chips = math.prod(hardware.read_topology(mesh.topology)[1])
    assert mesh.data * mesh.fsdp * mesh.tensor == chips <= 64


@pytest.mark.parametrize(
  ("name", "expected"),
  [
    ("v5e:4x4", ("v5e", (4, 4))),
    ("v5litepod-8", ("v5e", (2, 4))),
    ("v6e-64", ("v6e", (8, 8))),
    ("v4-8", ("v4", (2, 2, 1))),
    ("v5p-64", ("v5p", (2, 4, 4))),
  ],
)
def test_names_of_slices(name, expected):
  assert hardware.read_topology(name) == expected


@pytest.mark.parametrize(
  ("flags", "message"),
  [
    ([], "No hardware is named"),
    *(([f"--topology={x}"], "Write a slice as") for x in ("h100", "v6e:4", "v6e:0x4", "v6e-12")),
    (["--topology=v6e:2x2"], r"needs its compiler.*\n.*\[plan\]"),
    (["--topology=local", "--config.mesh.fsdp=64"], "needs 64 devices"),
  ],
)
def test_mistakes(flags, message, capsys, monkeypatch):
  monkeypatch.setitem(sys.modules, "libtpu", None)
  monkeypatch.delenv("TPU_LIBRARY_PATH", raising=False)
  assert main(["--config=grpo", "--mode=plan", *flags]) == 2
  assert re.search(message, capsys.readouterr().err)


@pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="Needs the extra `plan`.")
def test_the_tpu_compiler_takes_every_program(tmp_path, real_compiler, monkeypatch):
  offline = ["unshare", "--map-root-user", "--net"]
  if not shutil.which("unshare") or subprocess.run([*offline, "true"]).returncode:
    pytest.skip("libtpu is only loaded where the network can be cut off.")
  monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))  # libtpu may be installed apart.
  flags = small_flags(tmp_path, head_dim=128)
  command = [*offline, sys.executable, "-m", "rl_lm.main", *flags, "--topology=v5e:2x4"]
  done = subprocess.run(command, capture_output=True, text=True)
  assert done.returncode == 0, done.stdout + done.stderr
  assert re.search(r"^gradient .* splash$", done.stdout, re.MULTILINE)
  assert "Nothing else gathers" in done.stdout and "of 15.75 GiB" in done.stdout
