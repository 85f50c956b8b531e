"""``groupby`` and ``regionprops``."""
