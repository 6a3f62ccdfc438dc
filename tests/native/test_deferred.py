"""A deferred call is traced only when it runs, and gives what the function does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from dynx.native.call import takes_all
from dynx.native.deferred import deferred
from tests.helpers import close

pytestmark = pytest.mark.skipif(not takes_all(jax.make_jaxpr(jnp.sin)(1.0)), reason="The back end is not in use.")
X = np.linspace(0, 1, 10_000).reshape(100, 100)


def test_a_branch_is_traced_when_it_is_first_taken():
    traces = []

    def rare(x):
        traces.append(x)
        return jnp.diagonal(jnp.sin(x) @ x).sum()

    either = jax.jit(lambda x, flag: lax.cond(flag, lambda: deferred(rare, x[0, 0], x), lambda: x[0, 1]))
    assert either(X, False) == X[0, 1] and not traces
    close([either(X, True), either(X, True)], [np.trace(np.sin(X) @ X)] * 2)
    assert len(traces) == 1
    close(jax.vmap(either, (0, None))(np.stack([X, 0 * X]), True), [np.trace(np.sin(X) @ X), 0])
    close(jax.grad(either)(X, True), jax.grad(rare)(X))


def test_what_the_back_end_cannot_take_is_nan():
    with pytest.warns(UserWarning, match="could not be compiled on demand"):
        assert np.isnan(jax.jit(lambda x: deferred(jnp.linalg.eigvalsh, x[0], x))(X)).all()
