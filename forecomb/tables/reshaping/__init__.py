"""Return tables in tidy form: one row per observation, with one time column and no totals."""
