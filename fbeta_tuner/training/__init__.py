"""Training and validating one candidate. This package runs in the workers."""
