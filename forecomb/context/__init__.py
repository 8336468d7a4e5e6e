"""The context model: boosted trees that adjust any method's weights, correction and interval widths."""
