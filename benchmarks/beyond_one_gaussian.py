"""The default filter where one Gaussian is not enough: `python -m benchmarks.beyond_one_gaussian [part] [first last]`.

`hard_cases` holds each of them against its reference, and fits a parameter. `random_models` draws nonlinear models of
one and two states, and counts those that are right, refused and wrong. Right is within one for each 100 rows.
"""

import collections
import sys
import time

import jax
import numpyro
import numpyro.distributions as dist

import dynx as dsx
from tests.hard_cases import beyond_one_gaussian as cases
from tests.hard_cases.random_nonlinear import random_case, verdict

HARD_CASES = [
    ("A state in the sensor's noise", cases.volatile_level, dsx.Filter()),
    ("A force in the sensor's noise", cases.noise_from_a_force, dsx.Filter()),
    ("A state in the steps' noise", lambda: cases.volatile_level(in_steps=True), dsx.Filter()),
    ("Student's steps", lambda: cases.heavy_steps(2.05), dsx.Filter()),
    ("Cauchy's steps", lambda: cases.heavy_steps(1), dsx.Filter()),
    ("Log-normal steps", cases.ricker, dsx.Filter()),
    ("Whole numbers", cases.thinned_counts, dsx.Filter()),
    ("tanh drift, gaps of 1", lambda: cases.sharp_drift(1), dsx.Filter()),
    ("tanh drift, gaps of 3", lambda: cases.sharp_drift(3), dsx.Filter()),
    ("sign drift, gaps of 1", lambda: cases.sharp_drift(1, is_switch=True), dsx.Filter()),
    ("sign drift, gaps of 3", lambda: cases.sharp_drift(3, is_switch=True), dsx.Filter()),
    ("Square-root noise, 8 values", cases.square_root_noise, dsx.Filter()),
    ("Square-root noise, 100 values", lambda: cases.square_root_noise(100), dsx.Filter()),
    ("A force through exp", lambda: cases.exponential_force(particles=300_000), dsx.ODEFilter()),
]


def fitted(case, handler):
    """The case's parameter as a multiple of the truth, and its standard error, and the CPU time."""

    def model():
        multiple = numpyro.sample("multiple", dist.LogNormal(0.2, 0.5))
        dsx.sample("y", case.build(multiple), obs_times=case.times, obs_values=case.y)

    start = time.process_time()
    estimate = dsx.fit(handler(model), init_values={"multiple": 1.2}, progress_bar=False)
    found, error = estimate.params["multiple"], estimate.standard_errors["multiple"]
    return f"{found:.2f} ± {error:.2f} | {time.process_time() - start:.0f} s"


def hard_cases(first=0, last=None):
    print("| Model | dynx | Reference | Bound | Fitted, over the truth | CPU time |\n|---|--:|--:|--:|--:|--:|")
    for name, make, handler in HARD_CASES[first:last]:
        case = make()
        ours = case.result(handler=handler).log_likelihood
        print(f"| {name} | {ours:.3f} | {case.reference():.3f} | {case.bound} | {fitted(case, handler)} |", flush=True)


def random_models(first=0, last=290):
    counts = collections.Counter()
    for seed in range(first, last):
        name, case = random_case(seed)
        outcome, error = verdict(case)
        counts[outcome] += 1
        print(f"{seed}: {name}: {outcome}, {error:.4f}", flush=True)
        jax.clear_caches()
    print(dict(counts))


def main():
    hard_cases()
    random_models()


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    part, *limits = sys.argv[1:] or ["main"]
    globals()[part](*map(int, limits))
