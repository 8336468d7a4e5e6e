"""Reading covariates from the tables of a user."""
