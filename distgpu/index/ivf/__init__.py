"""Inverted lists: each row is kept with its nearest centre, whole or as a product code."""
