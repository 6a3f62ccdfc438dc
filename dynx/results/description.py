"""What is known of a site before anything is computed, and the draws that need no more than that."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self

from dynx.aliases import AnyArray
from dynx.data.clock import StepSize
from dynx.engine.problem import Problem
from dynx.results.estimates import Labels
from dynx.runtime.precision import Precise


class Description(Precise):
    """A site's problem, with the times and names that its results are reported under.

    Attributes:
        label: The name of the filter that is tried first; `None` if no handler infers the states.
        problem: The problem on the data's own timeline.
        forecast: The same with rows for `predict_times`, if there are any.
        obs_times, predict_times: `(T,)` and `(P,)`, as numbers. A short series of a panel ends in NaN.
        dt: The step of a fixed-step model, which `previous=` goes on with.
    """

    label: str | None
    is_smoother: bool
    problem: Problem
    forecast: Problem | None
    obs_times: AnyArray
    predict_times: AnyArray | None
    state_labels: Labels
    sensor_labels: Labels
    dt: StepSize | None

    @property
    def method(self) -> str | None:
        """The name of the filter."""
        return self.label

    def with_problems(self, change: Callable[[Problem], Problem]) -> Self:
        """A copy with the same change made to the problem and to any forecast."""
        return self.replace(problem=change(self.problem), forecast=self.forecast and change(self.forecast))

    def _problem(self, *times: str) -> Problem:
        """The smallest problem that has rows for these times, each `"observed"` or `"predicted"`."""
        return self.forecast if "predicted" in times and self.forecast else self.problem

    def _times(self, times: str) -> AnyArray | None:
        return self.obs_times if times == "observed" else self.predict_times
