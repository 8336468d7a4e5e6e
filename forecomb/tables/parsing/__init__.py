"""Convert a tidy table to validated arrays, as its `ReadPlan` specifies."""
