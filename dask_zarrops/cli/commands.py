"""The commands and their options."""

import atexit
import gc
import warnings
from collections.abc import Callable
from typing import Any

import click

from dask_zarrops import __version__
from dask_zarrops.cli import parsing
from dask_zarrops.cli.messages import one_line, warning_printer

_Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class _Commands(click.Group):
    """Ends every failure with one line on standard error."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = warning_printer()
                return super().invoke(ctx)
        except (click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            resumable = ctx.invoked_subcommand == "copy"
            advice = " Run the same command with --resume to continue." if resumable else ""
            click.echo(f"Stopped.{advice}", err=True)
            ctx.exit(130)
        except click.UsageError as error:
            message = one_line(error.format_message())
            if message.startswith("Got unexpected extra argument"):
                message += "; an array's name goes in the path, as in weather.nc/t2m"
            click.echo(f"Error: {message}", err=True)
            ctx.exit(error.exit_code)
        except Exception as error:
            click.echo(f"Error: {one_line(str(error) or type(error).__name__)}", err=True)
            ctx.exit(1)


def _together(*decorators: _Decorator) -> _Decorator:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


_storage = click.option(
    "--storage-option",
    "storage",
    type=parsing.pair,
    multiple=True,
    metavar="NAME=VALUE",
    help="For URLs, such as anon=true. May be repeated.",
)

_running = _together(
    click.option("--scheduler", metavar="ADDRESS", help="A running cluster, as tcp://host:8786."),
    click.option("--profile", is_flag=True, help="Show where the time went, on standard error."),
    _storage,
)

_decode = click.option(
    "--decode/--raw",
    default=None,
    help="Apply a packed array's scale, offset and missing value, as by default; or take the stored values.",
)

_statistic = _together(
    click.argument("path"),
    click.option(
        "--bins",
        type=parsing.bins,
        default="256",
        show_default=True,
        metavar="N|EDGES",
        help="A number of bins, or edges as 0,10,100.",
    ),
    click.option(
        "--range",
        "limits",
        type=parsing.number,
        nargs=2,
        metavar="LOW HIGH",
        help="The span of the bins. By default, the data's.",
    ),
    click.option("--region", type=parsing.region, metavar="SLICES", help="Such as 0:100,:,5."),
    click.option(
        "--axis",
        type=parsing.axes,
        multiple=True,
        metavar="AXES",
        help="The axes to reduce, as 1,2 or y,x.",
    ),
    click.option("--ignore", type=parsing.number, metavar="VALUE", help="A value to leave out."),
    _decode,
    click.option("--json", "as_json", is_flag=True, help="Print JSON and nothing else."),
    click.option("--output", metavar="PATH", help="Save to a .csv file, or else to Zarr."),
    click.option("--overwrite", is_flag=True, help="Let --output replace a Zarr array."),
    click.option("--plot", metavar="FILE", help="Save a plot, such as out.png."),
    click.option(
        "--explain", is_flag=True, help="Show the plan; stop there unless an output is asked for."
    ),
    _running,
)


@click.group("zarrops", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Exact statistics and safe copies of Zarr arrays larger than memory."""
    # Collecting Dask's and zarr's modules at exit would take a sixth of a small job's time.
    atexit.register(gc.freeze)


@main.command()
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@_storage
def info(**options: Any) -> None:
    """List the arrays in a Zarr store or an HDF5, netCDF or TIFF file, without reading a chunk."""
    parsing.check_source(options["path"])
    from dask_zarrops.cli.info import describe

    describe(**options)


@main.command()
@_statistic
def histogram(**options: Any) -> None:
    """The histogram of a Zarr or HDF5 array, or of each channel of an OME-Zarr image."""
    parsing.check_source(options["path"])
    from dask_zarrops.cli.statistics import report

    report(q=None, **options)


@main.command()
@_statistic
@click.option(
    "--q",
    "-q",
    "--quantiles",
    "q",
    type=parsing.numbers,
    multiple=True,
    default=["0.001,0.5,0.999"],
    show_default=True,
    metavar="Q,Q",
    help="Quantiles, from 0 to 1.",
)
def summarize(q: tuple[list[float], ...], **options: Any) -> None:
    """Count, extremes, moments, exact quantiles, histogram and Otsu's threshold.

    An OME-Zarr plate gives a row for each well, field and channel, and the whole plate's figures.
    """
    parsing.check_source(options["path"])
    from dask_zarrops.cli.statistics import report

    report(q=[value for values in q for value in values], **options)


@main.command()
@click.argument("labels_path", metavar="LABELS")
@click.argument("image", required=False)
@_decode
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of CSV.")
@click.option("--output", metavar="FILE", help="Save to a .csv or .json file instead of printing.")
@_running
def labels(**options: Any) -> None:
    """The area, bounding box, centroid and intensity of every labelled object.

    LABELS is an array of integers, in which 0 is background. IMAGE holds the intensities.
    """
    for path in filter(None, (options["labels_path"], options["image"])):
        parsing.check_source(path)
    from dask_zarrops.cli.objects import measure

    measure(**options)


@main.command()
@click.argument("source", nargs=-1, metavar="SOURCE...")
@click.argument("target")
@click.option(
    "--chunks",
    type=parsing.shape,
    metavar="SIZES",
    help="Such as 64,128,128 or time=-1,lat=30, where -1 is a whole axis.",
)
@click.option(
    "--shards", type=parsing.shape, metavar="SIZES", help="The same, in multiples of the chunks."
)
@click.option("--zarr-format", type=click.Choice([2, 3]), help="By default the source's, or 3.")
@click.option(
    "--where",
    type=parsing.mask,
    multiple=True,
    metavar="DIMENSION=MASK",
    help="Filter by a mask or indices, in a Zarr array or a .npy file.",
)
@click.option("--overwrite", is_flag=True, help="Replace the target.")
@click.option("--resume", is_flag=True, help="Finish an interrupted copy.")
@click.option("--verify", is_flag=True, help="Read the target back and compare.")
@_running
def copy(**options: Any) -> None:
    """Copy an array or a group, from Zarr, HDF5, netCDF or TIFF, to Zarr.

    SOURCE may continue into a file, as in scan.h5/raw/volume. Several netCDF files are combined.
    """
    if not (sources := options.pop("source")):
        raise click.UsageError("Missing argument 'TARGET'.")
    for source in sources:
        parsing.check_source(source)
    from dask_zarrops.cli.copying import run_copy

    run_copy(sources, **options)


@main.command()
@click.argument("folder", default=".")
def examples(folder: str) -> None:
    """Make the small data sets that the manual's examples use, in FOLDER or here."""
    from dask_zarrops.cli.examples import make_examples

    make_examples(folder)


@main.command()
@click.option(
    "--size",
    type=click.IntRange(min=2),
    default=256,
    show_default=True,
    metavar="MIB",
    help="Of the volume.",
)
def demo(size: int) -> None:
    """Make a small volume, and histogram it beside stock Dask."""
    from dask_zarrops.cli.demonstration import run_demo

    run_demo(size)
