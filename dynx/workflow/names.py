"""The names under which sites, and the parts of nested values, are stored and shown."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import jax
import numpy as np

from dynx.aliases import AnyArray

if TYPE_CHECKING:
    import xarray as xr


def stored_name(site: str) -> str:
    """A site's name in ArviZ. `handlers.scope` puts in a slash, which xarray and NetCDF keep for groups."""
    return site.replace("/", ".")


def named_leaves(values: Mapping[str, object]) -> dict[str, AnyArray]:
    """Each array of each site's value; one inside a dict or a list is named as in `net.layer.0`."""
    return {
        name + "".join(f".{jax.tree_util.keystr((key,), simple=True)}" for key in path): leaf
        for name, value in values.items()
        for path, leaf in jax.tree.leaves_with_path(value)
    }


def named_entries(values: Mapping[str, object]) -> dict[str, float]:
    """Each number of each site's value, named as in `scales[0]`."""
    return {
        name + (str(list(index)) if index else ""): float(entry)
        for name, value in named_leaves(values).items()
        for index, entry in np.ndenumerate(np.asarray(value))
    }


def series_site(group: "xr.Dataset | xr.DataTree", site: str | None) -> str:
    """The `dsx.sample` site that is meant, among the variables of a group from `to_arviz`."""
    names = [name for name, values in group.data_vars.items() if f"{name}_time" in values.coords]
    if site is not None and stored_name(site) in group.data_vars:
        return stored_name(site)
    if site is None and len(choices := names or list(group.data_vars)) == 1:
        return choices[0]
    raise ValueError(f"The model has the sites {names or list(group.data_vars)}. Choose one with site=.")
