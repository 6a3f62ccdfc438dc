"""Matplotlib pictures of states, forces, forecasts, impulse responses and residuals."""

from dynx.plot.figures import forces, forecast, impulse_response, residuals, states

__all__ = ["forces", "forecast", "impulse_response", "residuals", "states"]
