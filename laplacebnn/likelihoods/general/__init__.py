"""What works for any likelihood: a batch's terms, its curvature, and its predictive by quadrature."""
