"""`GraphIndex`: a navigable graph with upper levels, which Faiss serves as HNSW."""
