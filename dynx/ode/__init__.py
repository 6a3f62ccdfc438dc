"""The probabilistic ODE solver: an integrated Wiener prior, conditioned on the equation at each step.

Time is scaled to run from 0 to 1. The state is a Nordsieck array, whose row k is the k-th derivative
times h**k / k! for the latest step h. The prior's matrices are then the same for every step size,
which is the preconditioning that keeps high orders stable.
"""
