"""The `Method` protocol and what all methods share: walk-forward evaluation, tuning and outlier filtering."""
