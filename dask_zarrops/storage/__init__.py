"""Everything that knows how Zarr lays arrays out, and how its versions differ."""
