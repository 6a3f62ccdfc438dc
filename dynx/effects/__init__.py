"""From a call of `sample` to a result: the handler stack, input checks, batching and the NumPyro sites."""
