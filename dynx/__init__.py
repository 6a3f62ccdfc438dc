"""Bayesian inference in dynamical systems, as a NumPyro extension."""

from dynx.discretizers import *
from dynx.effects.primitives import condition, sample, simulate
from dynx.inference.filters import *
from dynx.inference.ivp import solve_ivp
from dynx.inference.odefilters import ODEFilter
from dynx.inference.simulators import Simulator
from dynx.inference.smoothers import Smoother
from dynx.models import *
