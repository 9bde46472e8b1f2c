"""Entry point of `make gpu-check`. Python 3.12 can parse it, since GPU images often have no later version.

On an interpreter older than 3.14 the check runs from a temporary copy of the checkout, with 3.14's syntax rewritten.
"""

import ast
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
UNPARENTHESIZED_EXCEPT = re.compile(r"(?m)^( *except) ([\w.]+, [\w., ]+):")


def downgrade_syntax(source):
    """Return `source` with postponed annotations and parenthesised exception lists."""
    source = UNPARENTHESIZED_EXCEPT.sub(r"\1 (\2):", source)
    tree, lines = ast.parse(source), source.split("\n")
    if ast.get_docstring(tree):
        lines[tree.body[0].end_lineno - 1] += "; from __future__ import annotations"
    else:
        lines.insert(0, "from __future__ import annotations")
    return "\n".join(lines)


def copy_for_older_python(destination):
    for name in ("posenet", "benchmarks"):
        shutil.copytree(CHECKOUT / name, destination / name, ignore=shutil.ignore_patterns("__pycache__"))
    for script in CHECKOUT.glob("*.py"):
        shutil.copy(script, destination)
    for path in destination.rglob("*.py"):
        path.write_text(downgrade_syntax(path.read_text(encoding="utf-8")), encoding="utf-8")
    return destination


def run_check(root):
    """Return the check's exit status. PYTHONPATH is extended, since dependencies may be found through it."""
    import_paths = [root, root / "benchmarks", *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(path).absolute()) for path in import_paths)}
    return subprocess.call([sys.executable, root / "benchmarks/gpu_check/runner.py", *sys.argv[1:]], env=environment)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        is_supported = sys.version_info >= (3, 14)
        sys.exit(run_check(CHECKOUT if is_supported else copy_for_older_python(Path(directory))))
