"""The `race` method, and the loss statistics that it shares with other methods.

In order of data flow:

- `loss_sums` reduces losses to exponentially decayed sums, which `loss_statistics` maintains.
- `pooling` pools the series' scores within each group, and `duplicates` clusters near-duplicate models.
- `benchmark` converts scores to benchmark weights, and `runner` tilts those by the loss correlations.
- `combiner` is the method itself, with its `options` and their `defaults`.
"""
