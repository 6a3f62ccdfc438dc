"""What a scientist declares: states, evolutions, observations and priors."""

from dynx.models.arima import ARIMA, VectorAutoregression
from dynx.models.components import Autoregression, Cycle, Level, Regression, Seasonal, Trend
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
from dynx.models.lag_coefficients import InvertibleCoefficients, StationaryCoefficients
from dynx.models.lti import LTI_continuous, LTI_discrete
from dynx.models.multivariate import Correlated, Factors
from dynx.models.priors import IntegratedWiener, Matern, Periodic
from dynx.models.reactions import ReactionStateEvolution
from dynx.models.starts import Diffuse, Stationary, SteadyState
from dynx.models.structural_model import structural
from dynx.models.triggers import Trigger

__all__ = [
    "ARIMA", "HMM", "Autoregression", "ContinuousTimeStateEvolution", "Correlated", "Cycle", "Diffuse",
    "DiracDeltaObservation", "DiscreteTimeStateEvolution", "DynamicalModel", "FactoredNormal", "Factors",
    "GaussianObservation", "GaussianStateEvolution", "IntegratedWiener", "InvertibleCoefficients", "LTI_continuous",
    "LTI_discrete", "Level", "LinearGaussianObservation", "LinearGaussianStateEvolution", "MarkovRegimes", "Matern",
    "Periodic", "ReactionStateEvolution", "Regression", "Seasonal", "SecondOrderStateEvolution", "Stationary",
    "StationaryCoefficients", "SteadyState", "Trend", "Trigger", "VectorAutoregression", "batched", "structural",
]  # fmt: skip
