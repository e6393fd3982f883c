"""All that knows Dask: datasets, tables of shards, placement and progress."""
