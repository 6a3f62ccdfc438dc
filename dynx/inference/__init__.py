"""The handlers that interpret a site, and the probabilistic ODE solver on its own."""
