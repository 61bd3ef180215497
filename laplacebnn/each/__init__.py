"""`fit_each`: one formula fitted to many curves at once."""
