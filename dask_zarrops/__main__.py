"""``python -m dask_zarrops``."""

from dask_zarrops.cli import main

if __name__ == "__main__":
    main(prog_name="zarrops")
