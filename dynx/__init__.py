"""Bayesian inference in dynamical systems, as a NumPyro extension."""

import importlib
from types import ModuleType

from dynx.control.mppi import MPPI
from dynx.discretizers import IWP, Discretizer, euler_maruyama, exact_linear, local_linearization, moment_matching
from dynx.effects.primitives import condition, sample, simulate
from dynx.filters.posterior import Joint
from dynx.inference.filters import (
    EKFConfig,
    EnKFConfig,
    Filter,
    FilterConfig,
    GridConfig,
    HMMConfig,
    IteratedEKFConfig,
    KFConfig,
    Mixture,
    PFConfig,
    QuadratureConfig,
    SwitchingConfig,
    UKFConfig,
)
from dynx.inference.ivp import ODESolution, solve_ivp
from dynx.inference.latent_paths import LatentPath
from dynx.inference.odefilters import ODEFilter
from dynx.inference.pmmh import PMMH
from dynx.inference.simulators import Simulator
from dynx.inference.smoothers import Smoother
from dynx.models import (
    ARIMA,
    HMM,
    Autoregression,
    ContinuousTimeStateEvolution,
    Correlated,
    Cycle,
    Diffuse,
    DiracDeltaObservation,
    DiscreteTimeStateEvolution,
    DynamicalModel,
    FactoredNormal,
    Factors,
    GaussianObservation,
    GaussianStateEvolution,
    IntegratedWiener,
    InvertibleCoefficients,
    Level,
    LinearGaussianObservation,
    LinearGaussianStateEvolution,
    LTI_continuous,
    LTI_discrete,
    MarkovRegimes,
    Matern,
    Periodic,
    Regression,
    Seasonal,
    SecondOrderStateEvolution,
    Stationary,
    StationaryCoefficients,
    SteadyState,
    Trend,
    Trigger,
    VectorAutoregression,
    batched,
    structural,
)
from dynx.results.estimates import Estimates, SignalEstimates, Simulation
from dynx.results.result import Result
from dynx.system.policy import Estimate
from dynx.workflow import (
    EMResult,
    FitResult,
    Score,
    compare,
    crps,
    em,
    fit,
    leave_future_out,
    leave_one_series_out,
    log_score,
    one_step_ahead,
    to_arviz,
)
from dynx.workflow.impulse_responses import impulse_response
from dynx.workflow.scores import energy_score

__all__ = [
    "ARIMA",
    "HMM",
    "IWP",
    "MPPI",
    "PMMH",
    "Autoregression",
    "ContinuousTimeStateEvolution",
    "Correlated",
    "Cycle",
    "Diffuse",
    "DiracDeltaObservation",
    "DiscreteTimeStateEvolution",
    "Discretizer",
    "DynamicalModel",
    "EKFConfig",
    "EMResult",
    "EnKFConfig",
    "Estimate",
    "Estimates",
    "FactoredNormal",
    "Factors",
    "Filter",
    "FilterConfig",
    "FitResult",
    "GaussianObservation",
    "GaussianStateEvolution",
    "GridConfig",
    "HMMConfig",
    "IntegratedWiener",
    "InvertibleCoefficients",
    "IteratedEKFConfig",
    "Joint",
    "KFConfig",
    "LTI_continuous",
    "LTI_discrete",
    "LatentPath",
    "Level",
    "LinearGaussianObservation",
    "LinearGaussianStateEvolution",
    "MarkovRegimes",
    "Matern",
    "Mixture",
    "ODEFilter",
    "ODESolution",
    "PFConfig",
    "Periodic",
    "QuadratureConfig",
    "Regression",
    "Result",
    "Score",
    "Seasonal",
    "SecondOrderStateEvolution",
    "SignalEstimates",
    "Simulation",
    "Simulator",
    "Smoother",
    "Stationary",
    "StationaryCoefficients",
    "SteadyState",
    "SwitchingConfig",
    "Trend",
    "Trigger",
    "UKFConfig",
    "VectorAutoregression",
    "batched",
    "compare",
    "condition",
    "crps",
    "em",
    "energy_score",
    "euler_maruyama",
    "exact_linear",
    "fit",
    "impulse_response",
    "leave_future_out",
    "leave_one_series_out",
    "local_linearization",
    "log_score",
    "moment_matching",
    "one_step_ahead",
    "sample",
    "simulate",
    "solve_ivp",
    "structural",
    "to_arviz",
]


def __getattr__(name: str) -> ModuleType:
    # Matplotlib is slow to import, so `dynx.plot` waits until it is used.
    if name == "plot":
        return importlib.import_module("dynx.plot")
    raise AttributeError(f"module 'dynx' has no attribute {name!r}")
