"""Validation and scikit-learn's conventions. Each formulation only states its program."""
