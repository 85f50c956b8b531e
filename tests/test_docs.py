import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import dask_zarrops as zo
from dask_zarrops.cli import main
from dask_zarrops.cli.examples import make_examples
from tests.support.examples import run_page

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SLOW = ("clusters", "microscopy", "climate", "genetics")
WITH_EXAMPLES = [
    page for page in PAGES if re.search(r"^```python|^zarrops ", page.read_text(), re.M)
]


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    make_examples(str(folder := tmp_path_factory.mktemp("examples")))
    return folder


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.stem in SLOW))
        for page in WITH_EXAMPLES
    ],
)
def test_examples_run(page, examples, tmp_path, monkeypatch):
    shutil.copytree(examples, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    assert run_page(page) > 0


def test_links_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), (page.name, link)
        for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", page.read_text()):
            titles = re.findall(r"^#+ (.*)", (page.parent / (link or page.name)).read_text(), re.M)
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert anchor in anchors, (page.name, link, anchor)


def test_the_chart_finds_every_job_in_the_tables(tmp_path):
    from benchmarks import chart

    tables = (ROOT / "docs/benchmarks.md").read_text()
    assert all(
        float(chart.speed_ups(tables, job)[0]) > 1 for jobs in chart.KINDS.values() for job in jobs
    )
    chart.draw(tables, tmp_path / "speed.png")


def test_every_name_argument_setting_and_option_is_documented():
    api = (ROOT / "docs/api.md").read_text()
    for name in zo.__all__:
        assert name in api
        if inspect.isfunction(function := getattr(zo, name)):
            assert all(parameter in api for parameter in inspect.signature(function).parameters), (
                name
            )
    for setting, default in yaml.safe_load((ROOT / "dask_zarrops/zarrops.yaml").read_text())[
        "zarrops"
    ].items():
        assert f"| `{setting}` | {default} |" in (ROOT / "docs/configuration.md").read_text()
    for command in main.commands.values():
        options = [option.opts[0] for option in command.params if option.opts[0].startswith("--")]
        assert all(option in (ROOT / "docs/command-line.md").read_text() for option in options)


@pytest.mark.slow
def test_the_benchmarks_still_run(tmp_path):
    pytest.importorskip("ihist")
    suites = [
        "histogram",
        "statistics",
        "writing",
        "copying",
        "remote",
        "rewrites",
        "full_size",
        "axes",
        "groups",
        "members",
        "graphs",
        "pipelines",
        "experts",
        "never_slower",
        "loop",
        "shortcuts",
        "first_answer",
    ]
    command = [sys.executable, "-m", "benchmarks", "--small", "--data", tmp_path, *suites]
    assert subprocess.check_output(command, cwd=ROOT, text=True).count("###") >= 2 * len(suites) - 2


def test_the_benchmark_of_the_cuda_kernels_still_runs(cupy, tmp_path, capsys):
    from benchmarks import gpu_kernels, harness

    gpu_kernels.run(harness.Bench(tmp_path, small=True))
    assert capsys.readouterr().out.count("noisy") == len(gpu_kernels.WORKLOADS)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_benchmark_of_blocks_on_a_device_still_runs(backend, xp, tmp_path, capsys):
    """NumPy takes CuPy's place where there is none, since stock Dask needs more than the stand-in has."""
    from benchmarks import gpu, harness

    gpu.run_resident(harness.Bench(tmp_path, small=True), xp)
    assert capsys.readouterr().out.count("###") == 2
