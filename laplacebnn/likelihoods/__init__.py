"""The likelihoods, each in one file with its predictive distribution."""
