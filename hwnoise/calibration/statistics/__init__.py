"""Per-level statistics and the estimators common to all fits."""
