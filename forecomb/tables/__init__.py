"""Convert files and data frames to validated arrays and back, and load the benchmark data sets.

`forecasts.read_forecasts` and `raw.read_series` run these stages in order:

1. `files` loads a path, and `source` wraps the frame as an immutable `InputTable`.
2. `reshaping` returns a tidy table: one row per observation, with one time column and no totals.
3. `inference` returns a frozen `ReadPlan` with the role of each column.
4. `parsing` converts the table to arrays by that plan.

`schema` converts results back to the user's kind of table. `columns` and `time` serve every stage.
"""
