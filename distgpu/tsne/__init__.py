"""t-SNE: a layout in which each row keeps its neighbours."""
