"""The xarray accessor: the statistics that xarray lacks, with its coordinates and attributes."""
