"""Filters, smoothers and simulation, as pure functions of a staged system and a series."""
