"""Hamiltonian Monte Carlo, as the reference against which to check the approximations."""
