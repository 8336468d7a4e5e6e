"""The default method: an ensemble of three weighting rules, plus a correction of the models' common error.

In order of data flow:

- `preprocessing` merges near-duplicate models, and computes each row's median and dispersion.
- `error_history` tracks the errors of each series' median forecast, and derives features from them.
- `pooled_sums` accumulates, across the panel, the sufficient statistics of `least_squares` and `correction`.
- `ensemble` averages the weights of the race, a trimmed mean and constrained least squares.
- `combiner` is the method itself.
"""
