"""What comes after declaring a model: point estimates, ArviZ and scores."""

from dynx.workflow.expectation_maximization import EMResult, em
from dynx.workflow.inference_data import to_arviz
from dynx.workflow.model_comparison import Score, compare, leave_future_out, leave_one_series_out, one_step_ahead
from dynx.workflow.point_estimate import FitResult, fit
from dynx.workflow.profile_likelihood import Profile, profile
from dynx.workflow.scores import crps, log_score

__all__ = [
    "EMResult", "FitResult", "Profile", "Score", "compare", "crps", "em", "fit", "leave_future_out",
    "leave_one_series_out", "log_score", "one_step_ahead", "profile", "to_arviz",
]  # fmt: skip
