"""The combination methods, a module per family, and their registry."""
