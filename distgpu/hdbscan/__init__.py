"""HDBSCAN, with the functions of a fitted model under the hdbscan package's names."""

from distgpu.hdbscan.estimator import HDBSCAN

approximate_predict = HDBSCAN.approximate_predict
membership_vector = HDBSCAN.membership_vector
all_points_membership_vectors = HDBSCAN.all_points_membership_vectors

__all__ = ["HDBSCAN", "all_points_membership_vectors", "approximate_predict", "membership_vector"]
