"""Run by test_panels.py: four CPU devices in one process, or two in each of two. Arguments: [port, rank]."""

import re
import sys

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpyro.infer.util import log_density

import dynx as dsx


def main():
    jax.config.update("jax_num_cpu_devices", 2 if sys.argv[1:] else 4)
    jax.config.update("jax_enable_x64", True)
    if sys.argv[1:]:
        address = f"127.0.0.1:{sys.argv[1]}"
        jax.distributed.initialize(address, 2, process_id=int(sys.argv[2]), coordinator_bind_address=address)

    rng = np.random.default_rng(0)
    y, slopes = rng.normal(size=(8, 1500, 1)), rng.uniform(size=8)

    @dsx.Filter()
    def model(y):
        noise = numpyro.sample("noise", dist.HalfNormal(1.0))
        with numpyro.plate("series", len(y)):
            a = numpyro.sample("a", dist.Uniform())
            dsx.sample(
                "f",
                dsx.batched(lambda a: dsx.LTI_discrete(a * np.eye(2, k=1), noise**2, [1, 1], 1), a=a),
                obs_times=np.arange(y.shape[1]),
                obs_values=y,
            )

    compiled = jax.jit(jax.value_and_grad(lambda params, y: log_density(model, (y,), {}, params)[0]))
    params = {"noise": 0.7, "a": slopes}
    expected = compiled(params, y)
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((4,), ("series",), axis_types=(kind,))
        sharded = jax.make_array_from_callback(y.shape, NamedSharding(mesh, PartitionSpec("series")), y.__getitem__)
        with jax.set_mesh(mesh):
            actual, text = compiled(params, sharded), compiled.lower(params, sharded).compile().as_text()
            actual = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, PartitionSpec()))(actual)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-10), actual, expected)
        assert "f64[8,1500" not in text, "a device holds all the series"
        assert not re.search(r"all-gather\(.*while/body", text), "the devices exchange data at each step"

    if not sys.argv[1:]:
        mcmc = numpyro.infer.MCMC(
            numpyro.infer.NUTS(model),
            num_warmup=150,
            num_samples=150,
            num_chains=2,
            chain_method="parallel",
            progress_bar=False,
        )
        mcmc.run(jax.random.key(0), y[:2, :20])
        assert numpyro.diagnostics.split_gelman_rubin(mcmc.get_samples(group_by_chain=True)["noise"]) < 1.2


if __name__ == "__main__":
    main()
