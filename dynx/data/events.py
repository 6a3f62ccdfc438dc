"""A series' events as arrays: jumps of the state, and the starts and ends of infusions."""

from typing import NamedTuple

import jax
import numpy as np

from dynx.aliases import AnyArray
from dynx.checks import numpy_for


class Events(NamedTuple):
    """`E` events for each series of a batch. Each array is `(..., E, columns)`, with the same batch axes.

    A short series is filled up with events at infinity, which never happen. A NaN time marks traced input that
    breaks a rule.

    Attributes:
        times: When each happens.
        issued: The time in the row that it came from, which is earlier for a repeat or an infusion's end.
        values: The `e` of `jump(x, e, t)`.
        jumps: 1 if it goes through `jump`, else 0.
        rates: If there are infusions, the change in what is added to each state's drift.
        cycles: If any doses are at steady state, the interval between doses and the infusion's length; else zeros.
    """

    times: AnyArray
    issued: AnyArray
    values: AnyArray
    jumps: AnyArray
    rates: AnyArray | None = None
    cycles: AnyArray | None = None

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The axes that count series."""
        return self.times.shape[:-2]

    @classmethod
    def of_jumps(cls, times: AnyArray, values: AnyArray) -> "Events":
        """A jump at each of `times`, `(..., E)`, with `values` `(..., E, e)`."""
        events = cls(times[..., None], times[..., None], values, np.ones((times.shape[-1], 1)))
        return events.over(np.broadcast_shapes(times.shape[:-1], values.shape[:-2]))

    def over(self, shape: tuple[int, ...]) -> "Events":
        """The same events for each series of a batch of this shape."""
        return jax.tree.map(lambda leaf: numpy_for(leaf).broadcast_to(leaf, shape + leaf.shape[-2:]), self)

    def only(self, keep: AnyArray) -> "Events":
        """The events outside `keep`, `(..., E, 1)`, never happen."""
        xp = numpy_for(keep, self.times)
        kept = self._replace(times=xp.where(keep, self.times, np.inf), issued=xp.where(keep, self.issued, np.inf))
        return kept.over(kept.batch_shape)

    def of_series(self, numbers: np.ndarray) -> "Events":
        """The series with these numbers along the only batch axis. A negative one has no events."""
        return jax.tree.map(lambda leaf: leaf[numbers], self).only((numbers >= 0)[:, None, None])

    def split(self, series: np.ndarray, count: int) -> "Events":
        """One list of events as `count` series, given the number of the `series` that each is of."""
        sizes = np.bincount(series, minlength=count)
        places = np.arange(sizes.max())
        index = np.minimum((sizes.cumsum() - sizes)[:, None] + places, len(series) - 1)
        rows = np.argsort(series, kind="stable")[index]
        return jax.tree.map(lambda leaf: leaf[rows], self).only((places < sizes[:, None])[..., None])

    def in_order(self) -> "Events":
        """Earliest first. Those at one time keep their order."""
        order = numpy_for(self.times).argsort(self.times, axis=-2, stable=True)
        return jax.tree.map(lambda leaf: numpy_for(leaf, order).take_along_axis(leaf, order, axis=-2), self)

    def first_issued(self) -> AnyArray:
        """The time of each series' first row, `(..., 1, 1)`."""
        return self.issued.min(-2, keepdims=True)


def joined(*parts: Events) -> Events:
    """All these events, one part after another."""
    shape = np.broadcast_shapes(*(part.batch_shape for part in parts))
    parts = tuple(part.over(shape) for part in parts)

    def join(*leaves: AnyArray | None) -> AnyArray | None:
        widths = [leaf.shape[-1] for leaf in leaves if leaf is not None]
        if not widths:
            return None
        blanks = [np.zeros((*part.times.shape[:-1], widths[0])) for part in parts]
        filled = [blank if leaf is None else leaf for leaf, blank in zip(leaves, blanks, strict=True)]
        return numpy_for(filled).concatenate(filled, axis=-2)

    return Events(*(join(*leaves) for leaves in zip(*parts, strict=True)))  # type: ignore[arg-type]
