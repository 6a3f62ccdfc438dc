"""What users wait for, with no setting given but the handler, beside plain JAX that does the same.

Each workload runs in a fresh process for each side, so that nothing has been compiled before it.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from benchmarks.everyday import WORKLOADS
from benchmarks.timing import best_seconds, compiled, report, show, through_numpyro

ROOT, RELEASE = Path(__file__).parents[1], "fadf15d"
DRAWS, PATHS, PATH_SUBSTEPS = 200, 100, 32
TARGETS = {
    "Cholera, the demo": {"release": 20, "lean": 1.5, "lean first": 0.67},
    "SEIR": {"release": 20, "lean": 1.5},
    "SEIR, 3 age groups": {"release": 10},
}
COLUMNS = {
    "first": "First call",
    "gradient": "Value and gradient",
    "smoothed": "`smoothed`",
    "forces": "then `forces`",
    "to_arviz": f"`to_arviz`, {DRAWS} draws",
    "simulate": f"`simulate`, {PATHS} paths",
}


def seconds(call):
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def density(dsx, workload):
    """The log-likelihood as a function of the parameters, as NUTS computes it."""
    data = {"obs_times": workload.times, "obs_values": workload.data}
    return through_numpyro(workload.handler(dsx)(lambda p: dsx.sample("f", workload.dynamics(dsx, p), **data)))


def with_dynx(workload, p, draws):
    import arviz  # noqa: F401 (its import is no part of `to_arviz`)

    import dynx as dsx

    data = {"obs_times": workload.times, "obs_values": workload.data}
    yield compiled(density(dsx, workload), p)
    with workload.handler(dsx, smooth=True):
        result = dsx.condition(workload.dynamics(dsx, p), **data)
    yield lambda: result.smoothed.mean
    yield lambda: [signal.mean for signal in (result.forces | result.components).values()]

    @workload.handler(dsx)
    def model():
        dynamics = workload.dynamics(dsx, numpyro.sample("p", dist.LogNormal(jnp.zeros(3), 0.1).to_event()))
        with numpyro.plate_stack("series", workload.data.shape[:-2]):
            dsx.sample("f", dynamics, **data)

    yield lambda: dsx.to_arviz({"p": draws}, model, correct=False, progress_bar=False)
    options = {"rng_key": jax.random.key(0), "predict_times": workload.times, "n_simulations": PATHS}
    yield lambda: dsx.simulate(workload.dynamics(dsx, p), **options).observations


def with_plain_jax(workload, p, draws):
    build, times, y, key = workload.build, workload.times, workload.data, jax.random.key(0)
    yield compiled(lambda p: build(p).log_likelihood(times, y), p)
    smooth = jax.jit(lambda p: build(p).backward(times, y))
    yield lambda: smooth(p)
    yield lambda: jax.jit(lambda p: jax.tree.map(lambda x: jnp.exp(x[..., -1]), p))(smooth(p))
    yield lambda: jax.jit(jax.vmap(lambda p, key: build(p).backward(times, y, key)))(
        draws, jax.random.split(key, DRAWS)
    )
    simulate = jax.jit(jax.vmap(lambda p, key: build(p).simulate(times, key, PATH_SUBSTEPS), (None, 0)))
    yield lambda: simulate(p, jax.random.split(key, PATHS))


def child(name, side, *only):
    """Print the times as JSON. All but the gradient's are of a first call, compiling included."""
    jax.config.update("jax_enable_x64", True)
    draws = np.exp(0.01 * np.random.default_rng(0).normal(size=(DRAWS, 3)))
    calls = {"dynx": with_dynx, "plain": with_plain_jax}[side](WORKLOADS[name], jnp.ones(3), draws)
    gradient = next(calls)
    found = {"value": float(gradient.value[0]), "first": gradient.compile_seconds}
    found["gradient"] = best_seconds(gradient.call, budget=1.0)[0]
    if not only:
        found |= dict(zip(list(COLUMNS)[2:], map(seconds, calls), strict=True))
    print(json.dumps(found))


def measure(name, side, *only, source=ROOT):
    """`child` in a fresh process, with the dynx that is in `source`."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (source, ROOT)))}
    command = [sys.executable, "-P", ROOT / "benchmarks" / "defaults.py", name, side, *only]
    return json.loads(subprocess.check_output(command, env=environment, text=True).splitlines()[-1])


def table(*names):
    """Each cell has dynx's time, and how many times faster that is than plain JAX."""
    print(f"\n| Workload | {' | '.join(COLUMNS.values())} | Log-likelihoods differ by |\n|---|{'--:|' * 7}")
    for name in names or WORKLOADS:
        ours, theirs = measure(name, "dynx"), measure(name, "plain")
        cells = [f"{show(ours[key])}, {theirs[key] / ours[key]:.2g}×" for key in COLUMNS]
        cells[3] = cells[3] if ours["forces"] > 1e-3 else ""
        # A diffuse start and a wide one differ by a constant.
        gap = "" if name in ("Nile", "CO2") else f"{abs(ours['value'] - theirs['value']):.1g}"
        print(f"| {name} | {' | '.join(cells)} | {gap} |", flush=True)
    print()


def latent_forces():
    """The main job, beside the lean filter and the last release."""
    with tempfile.TemporaryDirectory() as release:
        archive = subprocess.check_output(["git", "archive", RELEASE, "dynx"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)
        for name, targets in TARGETS.items():
            ours, lean = (measure(name, side, "gradient") for side in ("dynx", "plain"))
            before = measure(name, "dynx", "gradient", source=release)
            # Both peers drive the state with link(E g), and dynx with E link(g).
            assert abs(before["value"] - lean["value"]) < 0.1 and abs(ours["value"] - before["value"]) < 1
            report(name, "the lean filter", ours["gradient"], lean["gradient"], targets.get("lean"), ours["first"])
            report(name, f"dynx {RELEASE}", ours["gradient"], before["gradient"], targets["release"], ours["first"])
            report(f"{name}, first call", f"dynx {RELEASE}", ours["first"], before["first"], 3)
            report(f"{name}, first call", "the lean filter", ours["first"], lean["first"], targets.get("lean first"))


def main():
    from benchmarks import defaults_and_peers

    latent_forces()
    defaults_and_peers.main()
    table()


if __name__ == "__main__":
    child(*sys.argv[1:])
