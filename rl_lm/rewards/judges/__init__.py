"""One interface to a frozen judge or teacher model. See docs/judges.md."""

from rl_lm.judge_options import judge_section
from rl_lm.rewards.judges.interface import Failure, Judge, Prompt, Reply
from rl_lm.rewards.judges.making import make_judge
from rl_lm.rewards.judges.quoting import quoted

__all__ = ["Failure", "Judge", "Prompt", "Reply", "judge_section", "make_judge", "quoted"]
