"""The reward and the hook of the frozen run."""


def varied(completions, **kwargs):
  return [float(sum(ord(c) % 3 == 0 for c in text)) for text in completions]


class Count:
  def __init__(self):
    self.calls = 0

  def __call__(self, run, metrics):
    self.calls += 1
    run.coefficients["kl"] *= 2
    return {"calls": self.calls, "kl_coefficient": run.coefficients["kl"]}

  def get_state(self):
    return self.calls

  def set_state(self, state):
    self.calls = state
