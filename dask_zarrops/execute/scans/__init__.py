"""The tasks of a scan, which read boxes of a plan and reduce them."""
