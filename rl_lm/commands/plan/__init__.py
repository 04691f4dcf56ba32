"""`--mode=plan`: compiles a run for its hardware, with neither the hardware nor the weights."""

from ml_collections import ConfigDict

from rl_lm import mesh as meshes
from rl_lm.commands.plan.advice import advise
from rl_lm.commands.plan.describe import describe_run
from rl_lm.commands.plan.hardware import devices_of
from rl_lm.commands.plan.measure import Measured, measure_all
from rl_lm.errors import UserError
from rl_lm.programs import device_bytes
from rl_lm.sampling import Sampler
from rl_lm.training.run import Run

GIB = 2**30


def plan(config: ConfigDict, topology: str | None = None) -> int:
  """Prints the memory that each program needs. Returns 0 if all fit and none gathers, else 1."""
  if not (topology := topology or config.mesh.topology):
    raise UserError(
      "No hardware is named. Pass --topology=v6e:4x4 for a TPU slice, or --topology=local."
    )
  devices = devices_of(topology)
  run, programs = describe_run(config, devices)
  used = {*run.mesh.devices.flat, *run.sampler_mesh.devices.flat}
  if topology != "local" and len(used) < len(devices):
    raise UserError(
      f"The mesh takes {len(used)} of the {len(devices)} chips of {topology}. Set one of "
      "mesh.data, mesh.fsdp and mesh.tensor to -1."
    )
  limit = meshes.device_memory(devices[0])
  each = f" of {limit / GIB:.2f} GiB" if limit else ""
  print(f"{config.model.name} on {topology}: {len(used)} x {devices[0].device_kind}{each}")
  for name, mesh in {"Learner": run.mesh, "Sampler": run.sampler_mesh}.items():
    print(f"{name}:", ", ".join(f"{axis} {size}" for axis, size in mesh.shape.items()))

  print(f"\n{'GiB on each chip':<34}{'held':>8}{'working':>9}{'total':>8}  kernel", flush=True)
  found: list[Measured] = []
  for one in measure_all(programs, run):
    found.append(one)
    sizes = f"{one.held / GIB:8.2f}{(one.total - one.held) / GIB:9.2f}{one.total / GIB:8.2f}"
    print(f"{one.program.name:<34}{sizes}  {one.kernel}".rstrip(), flush=True)

  peak = max(found, key=lambda one: one.total)
  parts = {name: device_bytes(tree) for name, tree in peak.parts.items()}
  listed = ", ".join(f"{name} {size / GIB:.2f}" for name, size in parts.items() if size)
  print(f"\nThe peak is in '{peak.program.name}', which holds: {listed}.")
  faults = [f"'{one.program.name}' {fault}" for one in found for fault in one.gathers]
  if run.mesh.size > 1 and all(one.compiled for one in found):
    print(_samplers_weights(run))
    print(*faults or ["Nothing else gathers a sharded stack of weights, or all logits."], sep="\n")
  if limit is None:
    print(f"It needs {peak.total / GIB:.2f} GiB on each device. These report no limit.")
    return int(bool(faults))
  over = [one for one in found if one.total > limit or not one.compiled]
  verdict = "It does not fit" if over else "It fits"
  print(f"{verdict}: {peak.total / GIB:.2f} of {limit / GIB:.2f} GiB on each chip.")
  for change in advise(config, run, over, limit):
    print(f"- {change}")
  return int(bool(over or faults))


def _samplers_weights(run: Run) -> str:
  assert isinstance(run.generator, Sampler)
  _, fsdp, tensor = run.sampler_mesh.shape.values()
  if fsdp > 1 and not run.generator.gathers_once(run.abstract_params):
    return "The sampler gathers each layer for every token, which is slow. Raise its tensor axis."
  return f"The sampler keeps {f'1/{tensor}' if tensor > 1 else 'all'} of the weights on each chip."
