"""A panel spread over devices. The model does not change; only the data's placement does.

This asks for four CPU devices. On several hosts, call `jax.distributed.initialize()` first and build
the array with `jax.make_array_from_process_local_data`.
"""

import jax
import matplotlib.pyplot as plt
import numpy as np

import dynx as dsx

jax.config.update("jax_num_cpu_devices", 4)
SERIES, TIMES = 400, np.arange(100)


def panel(slopes):
    return dsx.batched(lambda slope: dsx.LTI_discrete(A=slope, Q=1.0, H=1.0, R=0.25), slope=slopes)


@jax.jit
@dsx.Filter()
def climb(slopes, values):
    """One step of gradient ascent on every series' slope."""
    gradient = jax.grad(
        lambda slopes: dsx.condition(panel(slopes), obs_times=TIMES, obs_values=values).log_likelihood.sum()
    )
    return slopes + 0.2 * gradient(slopes) / (values**2).sum((1, 2))


truth = np.random.default_rng(0).uniform(-0.9, 0.9, SERIES)
values = dsx.simulate(panel(truth), rng_key=jax.random.key(0), predict_times=TIMES).observations[:, 0]

mesh = jax.make_mesh((jax.device_count(),), ("series",))
with jax.set_mesh(mesh):
    slopes, values = jax.device_put((np.zeros(SERIES, np.float32), np.asarray(values)), jax.P("series"))
    for _ in range(60):
        slopes = climb(slopes, values).block_until_ready()
print(
    f"{SERIES} series on {len(slopes.sharding.device_set)} devices; "
    f"error of the slopes {np.std(np.asarray(slopes) - truth):.3f}"
)

ax = plt.subplots(figsize=(5, 4), layout="constrained")[1]
for shard in slopes.addressable_shards:
    ax.plot(truth[shard.index], shard.data, ".", label=str(shard.device))
ax.axline((0, 0), slope=1, color="0.4", linewidth=1)
ax.set(xlabel="true slope", ylabel="estimate")
ax.legend(frameon=False)
plt.savefig("sharded_panel.png")
