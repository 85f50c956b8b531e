"""The public statistics: each checks its arguments and makes a plan."""
