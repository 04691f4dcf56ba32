"""The supervised and RL stages, and the learner that they share."""
