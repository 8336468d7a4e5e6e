"""Pure array operations on predictive distributions."""
