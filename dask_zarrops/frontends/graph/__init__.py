"""From a stock graph to a plan or a reason, and back. All use of Dask's private parts is here."""
