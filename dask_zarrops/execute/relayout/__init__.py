"""A change of layout in bounded memory and linear time.

Where every tile would decode most of the chunks, as from maps to time series, the array is read once
in *slabs* of whole chunks. Each slab is saved as one object, with each tile's piece of it contiguous.
"""
