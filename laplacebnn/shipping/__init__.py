"""`export`: a fit as a plain module."""
