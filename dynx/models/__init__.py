"""What a scientist declares: states, evolutions, observations and priors."""

from dynx.models.components import Autoregression, Cycle, Level, Regression, Seasonal, Trend, structural
from dynx.models.dynamical import DynamicalModel, MarkovRegimes, batched
from dynx.models.evolutions import ContinuousTimeStateEvolution, DiscreteTimeStateEvolution, SecondOrderStateEvolution
from dynx.models.exact_observation import DiracDeltaObservation
from dynx.models.factored_normal import FactoredNormal
from dynx.models.gaussian_parts import (
    GaussianObservation,
    GaussianStateEvolution,
    LinearGaussianObservation,
    LinearGaussianStateEvolution,
)
from dynx.models.hidden_markov import HMM
from dynx.models.lti import LTI_continuous, LTI_discrete
from dynx.models.priors import IntegratedWiener, Matern, Periodic
from dynx.models.reactions import ReactionStateEvolution
from dynx.models.starts import Diffuse, Stationary, SteadyState
from dynx.models.triggers import Trigger

__all__ = [
    "HMM", "Autoregression", "ContinuousTimeStateEvolution", "Cycle", "Diffuse", "DiracDeltaObservation",
    "DiscreteTimeStateEvolution",
    "DynamicalModel", "FactoredNormal", "GaussianObservation", "GaussianStateEvolution", "IntegratedWiener",
    "LTI_continuous", "LTI_discrete", "Level", "LinearGaussianObservation", "LinearGaussianStateEvolution",
    "MarkovRegimes", "Matern", "Periodic", "ReactionStateEvolution", "Regression", "Seasonal",
    "SecondOrderStateEvolution", "Stationary", "SteadyState", "Trend", "Trigger", "batched", "structural",
]  # fmt: skip
