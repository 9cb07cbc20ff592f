"""Scatters that become a select or an update, and those like them that must not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import agrees_with_jax, hlo_of, lower, normal

ROWS = np.array([2, -7, 0, 5, 4], np.int32)  # two are out of bounds, and are dropped


def along_rows(at, x):
    return jax.grad(lambda y: (jnp.take_along_axis(y, at[:, None], 1, fill_value=0) * x[:, :1]).sum())(x)


def by_vmap(at, x):
    return jax.vmap(lambda i, row: jnp.zeros((5, 3)).at[i].add(row[:3]))(at, x)


CASES = {
    "one for each row": (along_rows, False),
    "a window for each row": (by_vmap, False),
    "a constant place": (lambda at, x: x.at[3].set(x[0] * 2), False),
    "a constant place that is added to": (lambda at, x: x.at[3].add(x[0]), True),
    "several for one row": (lambda at, x: jnp.zeros(5).at[at].add(x[0]), True),
    "part of a row": (lambda at, x: jnp.zeros((5, 5)).at[at[0], :2].set(x[0, :2]), True),
}


@pytest.mark.parametrize("name", CASES)
def test_a_scatter_is_kept_only_where_it_is_needed(name):
    (function, is_kept), args = CASES[name], (ROWS, normal(5, 5))
    assert (" scatter(" in lower(hlo_of(function, *args), "hlo")) == is_kept
    agrees_with_jax(function, *args)
