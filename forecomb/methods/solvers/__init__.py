"""Methods that fit one weight vector to the forecast errors of a series or of a group of series."""
