"""A jitted sampler whose rows share their prompts' keys and values."""

from rl_lm.sampling.logits import Guide, LogitProcessor, SamplingParams
from rl_lm.sampling.rows import Completion, Request
from rl_lm.sampling.sampler import Sampler

__all__ = ["Completion", "Guide", "LogitProcessor", "Request", "Sampler", "SamplingParams"]
