"""Support vector classification."""
