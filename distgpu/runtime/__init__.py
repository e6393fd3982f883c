"""All that knows Dask: datasets, tables, the memory plan, recovery and progress."""
