"""Corrections to a predictive, from rows that it has not seen."""
