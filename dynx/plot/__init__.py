"""Matplotlib pictures of states, forces, forecasts and residuals."""

from dynx.plot.panels import forces, forecast, residuals, states

__all__ = ["forces", "forecast", "residuals", "states"]
