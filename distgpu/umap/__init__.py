"""UMAP: a fuzzy graph of the rows, and a layout of that."""
