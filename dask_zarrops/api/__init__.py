"""The public functions: each checks its arguments, opens its sources and makes a plan."""
