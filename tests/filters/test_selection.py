"""The default never gives a model to a filter that is blind to it, and leaves the others their method."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import dynx as dsx
from benchmarks import everyday
from dynx.filters.selection import choose_filter
from dynx.system.build import SiteInputs, stage_model
from dynx.system.controls import ControlLayout
from tests.hard_cases.beyond_one_gaussian import normal
from tests.hard_cases.random_nonlinear import random_case, verdict
from tests.helpers import KEY, close, differences, run
from tests.oracles import grids


def chosen(model, config=None):
    return choose_filter(config, stage_model(model, None, SiteInputs(ControlLayout(0, False))))


def three_states(step, sensor=lambda x, u, t: dist.Normal(x[0], 1.0)):
    return dsx.DynamicalModel(dist.Normal(jnp.ones(3), 0.1), lambda x, u, t, t_next: step(x), sensor)


def two_forces(drift, diffusion, sensor):
    forces = {"a": dsx.Matern(1.5, 5.0, 1.0), "b": dsx.Matern(1.5, 5.0, 1.0, link=jnp.exp)}
    evolution = dsx.ContinuousTimeStateEvolution(drift, diffusion, latent_forces=forces)
    return dsx.DynamicalModel(dist.Normal(0.0, 1.0), evolution, sensor)


BLIND = {
    "whole numbers": three_states(dist.Poisson),
    "StudentT steps": three_states(lambda x: dist.StudentT(3.0, x, 1.0)),
    "no variance": three_states(lambda x: dist.Cauchy(x, 1.0)),
    "within bounds": three_states(lambda x: dist.Gamma(5.0, 5 / x)),
    "number 2, that acts only": three_states(
        lambda x: dist.Normal(jnp.array([x[0] + x[1], x[1], 0.9 * x[2]]), jnp.array([jnp.exp(x[2]), 0.1, 0.1]))
    ),
    "number 3, that acts only": two_forces(
        lambda x, u, t, a, b: a - x, lambda x, u, t, b: b, lambda x, u, t: dist.Normal(x, 1.0)
    ),
}


@pytest.mark.parametrize("cause", BLIND)
def test_with_more_than_two_states_a_blind_filter_is_refused(cause):
    with pytest.raises(ValueError, match=f"{cause}.*LatentPath.*PFConfig"):
        chosen(BLIND[cause])


@pytest.mark.parametrize(
    "evolution", [dsx.ContinuousTimeStateEvolution(lambda x, u, t: -x), lambda x, u, t, t_next: dist.Delta(x / 2)]
)
def test_a_known_path_keeps_no_grid_in_reserve(evolution):
    model = dsx.DynamicalModel(np.ones(1), evolution, lambda x, u, t: dist.Normal(x, 0.1 * x))
    assert not chosen(model).may_give_way


def test_a_named_gaussian_filter_is_given_as_it_is():
    assert chosen(BLIND["whole numbers"], dsx.UKFConfig()) == dsx.UKFConfig()


def test_noise_that_grows_with_states_that_are_seen_stays_gaussian():
    model = three_states(lambda x: dist.Normal(jnp.array([x[0] + x[1], x[1] + x[2], x[2]]), jnp.sqrt(1 + x**2)))
    assert chosen(model) == dsx.UKFConfig()


def test_a_force_that_sets_the_sensors_noise_is_integrated():
    model = two_forces(lambda x, u, t, a, b: a - x, None, lambda x, u, t, b: dist.Normal(x, b))
    assert chosen(model) == dsx.QuadratureConfig()


@pytest.mark.parametrize("name", everyday.WORKLOADS)
def test_everyday_models_use_no_grid(name):
    workload = everyday.WORKLOADS[name]
    model = workload.dynamics(dsx, np.ones(3))
    config = chosen(model if isinstance(model, dsx.DynamicalModel) else model.build(p=np.ones(3)))
    assert not isinstance(config, dsx.GridConfig)
    assert not (config.may_give_way and run(model, workload.data[:30], times=workload.times[:30]).used_grid)


def test_log_normal_steps_of_three_states_are_filtered_in_logs():
    matrix = 0.8 * np.eye(3) + 0.1 * np.eye(3, k=1)
    y = np.exp(np.random.default_rng(0).normal(size=(10, 3)))
    ours = run(
        dsx.DynamicalModel(
            dist.LogNormal(jnp.zeros(3), 1.0),
            lambda x, u, t, t_next: dist.LogNormal(matrix @ jnp.log(x), 0.7),
            lambda x, u, t: dist.LogNormal(jnp.log(x), 0.5),
        ),
        y,
    )
    logs = run(dsx.LTI_discrete(matrix, 0.49 * np.eye(3), np.eye(3), 0.25 * np.eye(3)), np.log(y))
    close(ours.log_likelihood, logs.log_likelihood - np.log(y).sum(), 1e-5)
    close(ours.smoothed.mean, np.exp(logs.smoothed.mean + logs.smoothed.std**2 / 2), 1e-4)
    assert (ours.sample(KEY, 5) > 0).all()


def test_a_gaussian_filter_gives_way_only_where_it_does_not_fit():
    def model(bend):
        return dsx.DynamicalModel(
            dist.Normal(0.0, 1.0),
            lambda x, u, t, t_next: dist.Normal(0.5 * x + bend * jnp.sin(2 * x), 0.3),
            lambda x, u, t: dist.Normal(x, 1.0),
        )

    y = np.random.default_rng(0).normal(size=12)
    both = jax.jit(jax.value_and_grad(lambda p: run(model(p[0]), y).log_likelihood))
    close(both(np.array([0.01]))[0], run(model(0.01), y, dsx.UKFConfig()).log_likelihood, 1e-12)

    points = np.linspace(-8, 8, 1000)
    step = lambda new, old: normal(new, 0.5 * old + np.sin(2 * old), 0.3)  # noqa: E731
    total, filtered, matrix = grids.on_a_line(points, normal, step, normal, y)
    close(both(np.ones(1))[0], total, 1e-4)
    close(both(np.ones(1))[1], differences(lambda p: both(p)[0], [1.0], 1e-2), 1e-2)
    close(run(model(1.0), y).smoothed.mean[:, 0], grids.smoothed(filtered, matrix) @ points, 1e-3)
    first = run(model(1.0), y[:6])
    close(
        first.log_likelihood + run(model(1.0), y[6:], times=np.arange(6, 12), previous=first).log_likelihood,
        total,
        1e-4,
    )

    assert (run(model(0.01), y).method, first.method) == ("UKFConfig", "GridConfig")
    named = run(model(1.0), y[6:], dsx.GridConfig(), times=np.arange(6, 12), previous=first)
    close(first.log_likelihood + named.log_likelihood, total, 1e-4)
    panel = run(dsx.batched(model, bend=np.array([0.01, 1.0])), np.stack([y, y])[..., None], times=np.arange(12))
    assert panel.used_grid.tolist() == [False, True] and panel.method == "UKFConfig and GridConfig"


def test_fields_share_one_pass_where_the_grid_is_not_needed(monkeypatch):
    step = lambda x, u, t, t_next: dist.Normal(0.5 * x + 0.01 * jnp.cos(x), 0.3)  # noqa: E731
    model, y = dsx.DynamicalModel(dist.Normal(), step, lambda x, u, t: dist.Normal(x, 1.0)), np.sin(np.arange(7))
    whole = run(model, y, dsx.UKFConfig()).smoothed.mean
    result = run(model, y[3:], times=np.arange(3, 7), previous=run(model, y[:3]))

    traced, smooth = [], dsx.UKFConfig.smooth
    monkeypatch.setattr(dsx.UKFConfig, "smooth", lambda *args: traced.append(1) or smooth(*args))
    close([result.smoothed.mean, result.fitted.mean], [whole[3:]] * 2)
    assert len(traced) == 1


def test_a_python_number_has_a_gradient_through_either_filter(x64):
    def likelihood(bend):
        step = lambda x, u, t, t_next: dist.Normal(bend * jnp.sin(2 * x), 0.3)  # noqa: E731
        model = dsx.DynamicalModel(dist.Normal(0.0, 1.0), step, lambda x, u, t: dist.Normal(x, 1.0))
        return run(model, [0.3, -1.0, 0.8]).log_likelihood

    both = jax.value_and_grad(likelihood)
    close(jax.vmap(both)(jnp.array([0.01, 1.0]))[1], [both(0.01)[1], both(1.0)[1]], 1e-6)
    for bend in (0.01, 1.0):
        close(both(bend)[1], (both(bend + 0.005)[0] - both(bend - 0.005)[0]) / 0.01, 2e-3)


@pytest.mark.parametrize("seed", [2, 6, 10, 243])
def test_random_models_are_right(seed):
    assert verdict(random_case(seed)[1])[0] == "right"
