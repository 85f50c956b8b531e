"""The CUDA source compiles for real GPUs, and has no data race when run on threads."""

import os
import shutil
import subprocess
import sys
import warnings

import pytest

from dask_zarrops.kernels.cuda import launch

pytestmark = pytest.mark.slow


def needs(what, reason):
    if not what:
        (pytest.fail if os.environ.get("ZARROPS_REQUIRE_TOOLS") else pytest.skip)(reason)
    return what


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_nvrtc_compiles_every_instantiation(architecture):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            from cupy.cuda import nvrtc
        nvrtc.getVersion()
    except (ImportError, RuntimeError):
        needs(False, "CuPy and NVRTC are not installed")
    program = nvrtc.createProgram(launch.source(), "kernels.cu", [], [])
    for name in launch.INSTANTIATIONS:
        nvrtc.addNameExpression(program, name)
    # CuPy adds these to the options that it is given.
    options = [
        *launch.OPTIONS,
        "-ftz=true",
        "--device-as-default-execution-space",
        f"-arch={architecture}",
    ]
    try:
        nvrtc.compileProgram(program, options)
    finally:
        log = nvrtc.getProgramLog(program)
        print(log)
    assert "warning" not in log
    binary = nvrtc.getCUBIN(program)
    assert all(
        nvrtc.getLoweredName(program, name).encode() in binary for name in launch.INSTANTIATIONS
    )


def under_thread_sanitizer(*arguments):
    needs(shutil.which("g++") and shutil.which("setarch"), "needs g++ and setarch")
    runtime = subprocess.check_output(["g++", "-print-file-name=libtsan.so"], text=True).strip()
    needs(os.path.isabs(runtime), "ThreadSanitizer is not installed")
    settings = {
        "LD_PRELOAD": runtime,
        "TSAN_OPTIONS": "exitcode=66 halt_on_error=1 ignore_noninstrumented_modules=1",
    }
    environment = {
        **os.environ,
        **settings,
        "OPENBLAS_NUM_THREADS": "1",
        "ZARROPS_EMULATOR_FLAGS": " ".join(FLAGS),
    }
    command = ["setarch", "-R", sys.executable, "-m", "tests.support.every_kernel", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, cwd=ROOT)


FLAGS = ["-O0", "-fsanitize=thread"]
ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


@pytest.mark.parametrize(
    "fault",
    [
        (),
        (
            "atomicAdd(counters + (last - first) * copies + column, run)",
            "counters[(last - first) * copies] += run",
        ),
    ],
    ids=["as shipped", "planted race"],
)
def test_thread_sanitizer(fault):
    needs(shutil.which("g++"), "needs g++")
    from tests.support import emulated_kernels

    code = launch.source().replace(*fault) if fault else launch.source()
    assert (code != launch.source()) == bool(fault)
    emulated_kernels.built(code, FLAGS)
    run = under_thread_sanitizer(*fault)
    assert (run.returncode, "data race" in run.stderr) == ((66, True) if fault else (0, False)), (
        run.stderr
    )
