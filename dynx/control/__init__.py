"""Policies for `simulate(..., policy=)`."""
