"""Methods that combine whole distributions."""
