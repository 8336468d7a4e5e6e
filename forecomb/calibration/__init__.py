"""Quantiles of a combined forecast that are estimated or adjusted from its out-of-sample residuals."""
