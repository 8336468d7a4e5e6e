"""The built-in global models. They are listed by import path, so that each loads only when it is used.

The point forecast settings of the learners were chosen on the validation period (the last horizon of the
training series) of M3 and of M4 Yearly, Quarterly, Weekly and Hourly. The settings for covariates and
quantiles were added later, and are heuristic.
"""

LEARNERS: dict[str, str] = {
    "ShrunkAR": "forecomb.backtest.learners.autoregression:ShrunkAR",
    "PooledLinear": "forecomb.backtest.learners.linear:PooledLinear",
    "PooledRegression": "forecomb.backtest.learners.regression:PooledRegression",
    "PooledTrees": "forecomb.backtest.learners.trees:PooledTrees",
    "PooledMLP": "forecomb.backtest.learners.mlp:PooledMLP",
    "PooledLogMLP": "forecomb.backtest.learners.mlp:PooledLogMLP",
}
