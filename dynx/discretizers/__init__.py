"""Turn a continuous evolution into a discrete one."""

from dynx.discretizers.handler import Discretizer
from dynx.discretizers.iwp import IWP
from dynx.discretizers.schemes import (
    euler_maruyama,
    euler_multinomial,
    exact_linear,
    local_linearization,
    moment_matching,
)

__all__ = [
    "IWP",
    "Discretizer",
    "euler_maruyama",
    "euler_multinomial",
    "exact_linear",
    "local_linearization",
    "moment_matching",
]
