"""ODEs for the benchmarks, and the peers' solvers set up for them."""

import equinox.internal
import jax.numpy as jnp
import numpy as np
from probdiffeq import ivpsolve, probdiffeq

LOTKA_PARAMS, LOTKA_START = np.array([0.55, 0.028, 0.80, 0.024]), np.array([33.0, 6.0])
HIRES_START, HIRES_END = np.array([1, 0, 0, 0, 0, 0, 0, 0.0057]), 321.8122


def lotka(x, p=LOTKA_PARAMS, xp=jnp):
    return xp.array([(p[0] - p[1] * x[1]) * x[0], (p[3] * x[0] - p[2]) * x[1]])


def hires(y, xp=jnp):
    bound = 280 * y[5] * y[7]
    return xp.array(
        [
            -1.71 * y[0] + 0.43 * y[1] + 8.32 * y[2] + 0.0007,
            1.71 * y[0] - 8.75 * y[1],
            -10.03 * y[2] + 0.43 * y[3] + 0.035 * y[4],
            8.32 * y[1] + 1.71 * y[2] - 1.12 * y[3],
            -1.745 * y[4] + 0.43 * y[5] + 0.43 * y[6],
            -bound + 0.69 * y[3] + 1.71 * y[4] - 0.43 * y[5] + 0.69 * y[6],
            bound - 1.81 * y[6],
            1.81 * y[6] - bound,
        ]
    )


def probdiffeq_parts(drift, start, order, strategy):
    """The prior, solver and error estimate of probdiffeq's dense first-order method."""
    ode = probdiffeq.ode(lambda x, /, *, t: drift(x), jacobian=probdiffeq.jacobian_materialize())
    coefficients, _ = probdiffeq.jetexpand_ode_padded_scan(num=order)(ode, (jnp.asarray(start),), t=0.0)
    model = probdiffeq.state_space_model_dense()
    constraint = model.constraint_ode_ts1(ode)
    solver = probdiffeq.solver_dynamic(strategy=strategy, constraint=constraint)
    return model.prior_wiener_integrated(coefficients), {
        "solver": solver,
        "error": probdiffeq.error_residual_std(constraint=constraint),
    }


def probdiffeq_end_value(drift, start, end, order, rtol, atol):
    prior, parts = probdiffeq_parts(drift, start, order, probdiffeq.strategy_filter())
    return ivpsolve.solve_adaptive_terminal_values(**parts)(
        prior, t0=0.0, t1=end, rtol=rtol, atol=atol, dt0=1e-3
    ).u.mean[0]


def probdiffeq_log_likelihood(drift, start, times, y, std, order, rtol):
    def bounded_loop(condition, body, init):
        return equinox.internal.while_loop(condition, body, init, kind="bounded", max_steps=16)

    prior, parts = probdiffeq_parts(drift, start, order, probdiffeq.strategy_smoother_fixedpoint())
    solve = ivpsolve.solve_adaptive_save_at(**parts, while_loop=bounded_loop)
    posterior = solve(prior, save_at=jnp.asarray(times), rtol=rtol, atol=rtol).solution_full
    return probdiffeq.loss_lml_timeseries(average_pdfs=False)(y, posterior=posterior, std=jnp.full(y.shape, std))
