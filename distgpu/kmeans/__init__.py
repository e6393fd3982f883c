"""Exact k-means: seeding, Lloyd's rounds, and the estimator over them."""
