"""Code from other libraries, unchanged. They are installed apart: see docs/benchmarks.md."""

import warnings
from contextlib import nullcontext
from functools import partial

import allel
import dask.array as da
import numpy as np
import sgkit
import xarray as xr
import xclim
from dask_image import ndfilters, ndmorph

import dask_zarrops as zo
from benchmarks.axes import paths_in
from benchmarks.harness import ratio, row, seconds, table

INDICATORS = {
    "tg_mean": ("tas", {}),
    "tx_max": ("tasmax", {}),
    "frost_days": ("tasmin", {}),
    "tx_days_above": ("tasmax", {}),
    "growing_degree_days": ("tas", {}),
    "heating_degree_days": ("tas", {"freq": "MS"}),
    "consecutive_frost_days": ("tasmin", {"freq": "YS"}),
    "hot_spell_frequency": ("tasmax", {"thresh": "25 degC"}),
    "precip_accumulation": ("pr", {}),
    "wetdays": ("pr", {}),
    "daily_pr_intensity": ("pr", {}),
    "max_n_day_precipitation_amount": ("pr", {"window": 5}),
}
"""For each of xclim's, the variable that it takes and its options."""

FILTERS = {
    "gaussian_filter": lambda x: ndfilters.gaussian_filter(x, 1),
    "uniform_filter": lambda x: ndfilters.uniform_filter(x, 3),
    "maximum_filter": lambda x: ndfilters.maximum_filter(x, 3),
    "binary_dilation": lambda x: ndmorph.binary_dilation(x > 400),
}


def indicator(name, paths):
    variable, options = INDICATORS[name]
    ds = xr.open_zarr(paths["ds"])
    rain, temperature = ds.u.clip(min=0).assign_attrs(units="mm/d"), ds.t2m.assign_attrs(units="K")
    values = rain if variable == "pr" else temperature
    (result,) = getattr(xclim.atmos, name)(**{variable: values}, **options).values()
    return result.data


def sgkit_counts(function, variable, paths):
    calls = da.from_zarr(paths["gt"])
    ds = xr.Dataset(
        {
            "call_genotype": (("variants", "samples", "ploidy"), calls),
            "variant_allele": (("variants", "alleles"), np.full((len(calls), 2), b"A")),
        }
    )
    return getattr(sgkit, function)(ds)[variable].data


def allel_counts(method, paths, **options):
    counts = getattr(allel.GenotypeDaskArray(da.from_zarr(paths["gt"])), method)(**options)
    return getattr(counts, "values", counts)


def filtered(name, paths):
    return FILTERS[name](da.from_zarr(paths["x"])[:64]).max(axis=0)


JOBS = {
    **{f"xclim `{name}`": partial(indicator, name) for name in INDICATORS},
    "sgkit `count_variant_alleles`": partial(
        sgkit_counts, "count_variant_alleles", "variant_allele_count"
    ),
    "sgkit `variant_stats`": partial(sgkit_counts, "variant_stats", "variant_n_het"),
    "scikit-allel `count_alleles`": partial(allel_counts, "count_alleles", max_allele=1),
    "scikit-allel `count_het`": partial(allel_counts, "count_het", axis=1),
    "scikit-allel `count_missing`": partial(allel_counts, "count_missing", axis=0),
    **{f"dask-image `{name}`": partial(filtered, name) for name in FILTERS},
}


def done(job, paths, plugin):
    with zo.enable() if plugin else nullcontext(), warnings.catch_warnings(action="ignore"):
        return job(paths).compute()


def run(bench):
    paths = paths_in(bench)
    table("Other libraries", "job", "stock", "plugin", "over stock")
    with xclim.set_options(cf_compliance="log", data_validation="log"):
        for title, job in JOBS.items():
            contenders = {n: partial(done, job, paths, n == "plugin") for n in ("stock", "plugin")}
            took = bench.race(contenders, rounding=1e-3, turns=3)
            gain = took["stock"] / took["plugin"]
            row(title, seconds(took["stock"]), seconds(took["plugin"]), ratio(gain))
