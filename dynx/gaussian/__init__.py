"""Factored Gaussians and the algebra on them."""
