import flax.linen as nn
import jax
import numpy as np
import pytest

from rl_lm.optim.roles import Role, describe
from tests.optim.helpers import decoder_tree


def named(tree, role):
  return {about.name for about in jax.tree.leaves(describe(tree)) if about.role is role}


def test_the_decoder_tree():
  tree = decoder_tree()
  assert named(tree, Role.KERNEL) == {"layers/q_proj/kernel", "layers/up_proj/kernel"}
  assert named(tree, Role.TABLE) == {"embed/embedding", "lm_head/embedding"}
  assert named(tree, Role.VECTOR) == {
    "layers/q_proj/bias",
    "layers/input_layernorm/scale",
    "norm/scale",
  }


@pytest.mark.parametrize(
  ("shapes", "kernels"),
  [
    ({"w": (4, 3), "b": (3,)}, {"w"}),
    ({"w": (2, 4, 3), "b": (2, 3)}, {"w"}),
    ({"a": (4, 3), "b": (4, 3)}, {"a", "b"}),
    ({"w": (4, 3), "b": (4, 3)}, {"w", "b"}),
    (
      {"lm_head/kernel": (4, 9), "wte": (9, 4), "multi_head_attention/w": (4, 4)},
      {"multi_head_attention/w"},
    ),
    ({"model.embed_tokens.weight": (9, 4), "o_proj.weight": (4, 4)}, {"o_proj.weight"}),
    ({"q_norm/weight": (2, 4), "PreNorm_0/kernel": (4, 4)}, {"PreNorm_0/kernel"}),
    ({"scalar": (), "empty": (0, 3), "image": (3, 3, 4, 4)}, set()),
  ],
)
def test_other_naming_styles(shapes, kernels):
  assert named({name: np.zeros(shape) for name, shape in shapes.items()}, Role.KERNEL) == kernels


def test_integers_are_left_alone():
  assert describe(np.eye(3, dtype=int)).role is Role.OTHER


def test_flax_modules():
  class Model(nn.Module):
    @nn.compact
    def __call__(self, tokens):
      x = nn.LayerNorm()(nn.Conv(6, (3,))(nn.Embed(10, 6)(tokens)))
      x = nn.MultiHeadDotProductAttention(2, qkv_features=8, name="attention")(x)
      boxed = nn.with_partitioning(nn.initializers.lecun_normal(), ("in", "out"))
      return nn.Dense(10, name="head")(nn.Dense(5, kernel_init=boxed)(x))

  params = jax.eval_shape(Model().init, jax.random.key(0), np.zeros((1, 4), np.int32))["params"]
  leaves = jax.tree.leaves(describe(params))
  assert {about.name: about.matrix_shape for about in leaves if about.role is Role.KERNEL} == {
    "Dense_0/kernel": (6, 5),
    "attention/query/kernel": (6, 8),
    "attention/key/kernel": (6, 8),
    "attention/value/kernel": (6, 8),
    "attention/out/kernel": (8, 6),
  }
