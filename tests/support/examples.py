"""Run the examples of Markdown pages, in order, in a folder where ``zarrops examples`` has run.

``python`` blocks are run, and so is every line of an ``sh`` block that starts with ``zarrops``.
"""

import re
import shlex
import sys
from pathlib import Path

from click.testing import CliRunner

from dask_zarrops.cli import main


def run_page(page):
    """Gives the number of examples that ran."""
    scope, count = {}, 0
    for language, code in re.findall(
        r"^```(python|sh)\n(.*?)^```", Path(page).read_text(), re.M | re.S
    ):
        if language == "python":
            exec(compile(code, str(page), "exec"), scope)
            count += 1
        for line in re.findall(r"^zarrops (?!demo)(.*)", code, re.M) if language == "sh" else ():
            result = CliRunner().invoke(main, shlex.split(line, comments=True))
            assert result.exit_code == 0, f"zarrops {line}: {result.output}"
            count += 1
    return count


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        for page in sorted(path.glob("*.md")) if path.is_dir() else [path]:
            print(f"{page.name}: {run_page(page)} examples ran")
