"""What users call: the decorators, `launch`, saved environments and the Dask `Cluster`."""
