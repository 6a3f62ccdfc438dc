"""What a user waits for in a fresh process: the import, the first gradient, and a whole NUTS run."""

import importlib
import subprocess
import sys
import time


def child(library_name, task):
    import jax
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist

    from benchmarks.timing import compiled, through_numpyro
    from benchmarks.workloads import LENGTH, LORENZ, lorenz_sde

    jax.config.update("jax_enable_x64", True)
    library, config = (
        importlib.import_module(library_name),
        importlib.import_module(f"{library_name}.inference.filters").EKFConfig(),
    )
    y, times = jnp.asarray(LORENZ.data()), 0.01 * jnp.arange(LENGTH)

    def model(p, **rates):
        with library.Filter(config), library.Discretizer():
            library.sample("f", lorenz_sde(library, p, **rates), obs_times=times, obs_values=y)

    if task == "gradient":
        print(compiled(through_numpyro(lambda a: model([a, 1.0, 1.0])), 1.0).compile_seconds)
        return

    def with_priors():
        # The three parameters are the drift's, since dynestyx's gradient in the variances is NaN here.
        ranges = {"sigma": (5, 15), "rho": (10, 40), "beta": (1, 5)}
        sigma, rho, beta = (numpyro.sample(name, dist.Uniform(*ends)) for name, ends in ranges.items())
        model([rho / 28, 1.0, 1.0], sigma=sigma, beta=beta)

    mcmc = numpyro.infer.MCMC(numpyro.infer.NUTS(with_priors), num_warmup=300, num_samples=300, progress_bar=False)
    mcmc.run(jax.random.key(0))
    print(mcmc.get_samples()["rho"].mean())


def process(*arguments):
    """The seconds that a fresh Python takes, and the number that it prints last."""
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, *arguments], text=True, stderr=subprocess.DEVNULL)
    return time.perf_counter() - start, float(output.split()[-1])


def main():
    from benchmarks.timing import report

    turns = [[process("-c", f"import {name}; print(0)")[0] for name in ("dynx", "numpyro")] for _ in range(5)]
    ours, theirs = map(min, zip(*turns, strict=True))
    report("Import, within 0.5 s", "numpyro", ours, theirs, round(theirs / (theirs + 0.5), 2))
    first = [min(process("-m", __name__, name, "gradient")[1] for _ in range(3)) for name in ("dynx", "dynestyx")]
    report("Lorenz-63, first value and gradient", "dynestyx", *first, 3)
    (ours, our_mean), (theirs, their_mean) = (process("-m", __name__, name, "nuts") for name in ("dynx", "dynestyx"))
    assert abs(our_mean - their_mean) < 0.1
    report("Lorenz-63, NUTS, 300 + 300 draws, whole process", "dynestyx", ours, theirs, 20)


if __name__ == "__main__":
    child(*sys.argv[1:])
