"""From the name of a TPU slice to devices that can be compiled for, though not run on."""

import importlib.util
import math
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from rl_lm.errors import UserError
from rl_lm.extras import missing


class _Generation(NamedTuple):
  """Its name in `gcloud`, what the number after that name counts for a chip, and a slice's axes."""

  cloud_name: str
  cores: int
  axes: int


_GENERATIONS = {
  "v4": _Generation("v4", 2, 3),
  "v5e": _Generation("v5litepod", 1, 2),
  "v5p": _Generation("v5p", 2, 3),
  "v6e": _Generation("v6e", 1, 2),
}
_MOST_CHIPS = 8960


def read_topology(name: str) -> tuple[str, tuple[int, ...]]:
  """Returns the generation and shape of `v6e:8x8`, or of an accelerator type such as `v6e-64`."""
  for generation, (cloud_name, cores, axes) in _GENERATIONS.items():
    shape = [0]
    if match := re.fullmatch(rf"{generation}:(\d{{1,4}}(?:x\d{{1,4}}){{{axes - 1}}})", name):
      shape = [int(size) for size in match[1].split("x")]
    elif match := re.fullmatch(rf"(?:{generation}|{cloud_name})-(\d{{1,5}})", name):
      shape = [1] * axes
      while math.prod(shape) * cores < int(match[1]):
        shape = sorted([2 * shape[0], *shape[1:]])
      shape = sorted(shape, key=lambda size: size == 1) if axes == 3 else shape  # As in 2x2x1.
      shape = shape if math.prod(shape) * cores == int(match[1]) else [0]
    if 0 < math.prod(shape) <= _MOST_CHIPS:
      return generation, tuple(shape)
  raise UserError(
    f"The topology {name!r} is unknown. Write a slice as v5e:4x4, v6e:8x8, v4:2x2x4 or v5p:4x4x4, "
    "or as an accelerator type such as v6e-64. For this machine's devices, write local."
  )


def devices_of(topology: str) -> Sequence[Any]:
  """Returns a TPU slice's devices, or this machine's for `local`."""
  if topology == "local":
    return jax.devices()
  generation, shape = read_topology(topology)
  if not (importlib.util.find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH")):
    raise missing(
      "plan", "Planning for a TPU needs its compiler, libtpu, which runs on x86-64 Linux."
    )
  cloud_name, cores, _ = _GENERATIONS[generation]
  # Read as libtpu loads. It would otherwise ask the cloud's metadata server what machine this is.
  os.environ.update(
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE=f"{cloud_name}-{math.prod(shape) * cores}",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_WORKER_ID="0",
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
  )
  jax.config.update("jax_platforms", "cpu")  # Real chips, if there are any, are left alone.
  jax.config.update("jax_enable_compilation_cache", False)  # Such programs cannot be read back.
  from jax.experimental import topologies

  try:
    name = f"{generation}:{'x'.join(map(str, shape))}"
    # As in the cloud, a chip's two cores are one device.
    options: dict[str, Any] = {"chip_config_name": "megacore"} if cores == 2 else {}
    if math.prod(shape) == 1:
      options["chips_per_host_bounds"] = 1, 1, 1
    return topologies.get_topology_desc(name, "tpu", **options).devices
  except jax.errors.JaxRuntimeError as error:
    raise UserError(f"libtpu knows no slice {topology}. Choose another shape. {error}") from None
