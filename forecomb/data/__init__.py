"""The validated, immutable arrays that every other package works on."""
