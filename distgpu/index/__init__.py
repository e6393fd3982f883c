"""Indexes for approximate search, which Faiss can also serve."""
