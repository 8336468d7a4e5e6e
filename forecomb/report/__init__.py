"""HTML reports, figures and terminal output."""
