"""The M4 companion study, and files in the competition's submission format."""
