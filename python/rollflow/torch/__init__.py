"""The trainer's side: log-probabilities with gradients, and finding out why they drift."""

from rollflow.torch._compare import Comparison, compare
from rollflow.torch._policy import Policy
from rollflow.torch._rules import Scores, step_log_prob, transition
from rollflow.torch._scores import log_probs

__all__ = ["Comparison", "Policy", "Scores", "compare", "log_probs", "step_log_prob", "transition"]
