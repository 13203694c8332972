"""Worker processes, local and on Dask."""
