"""The public functions, on frames and files."""
