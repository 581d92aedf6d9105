"""The analysis of values, over every test in some libraries, beside the time to parse them.

python -m benchmarks.analysis_growth [PACKAGE...]
"""

import ast
import importlib.util
import statistics
import sys
import time
from pathlib import Path

from whyhang.source import budget, evaluate
from whyhang.source.origins import trace_branch
from whyhang.source.project import Project

PACKAGES = ("accelerate", "lightning", "torchmetrics", "torch.distributed", "sklearn")
_ENOUGH = 10**8


def project_of(package):
    top, *below = package.split(".")
    root = Path(importlib.util.find_spec(top).submodule_search_locations[0])
    files = [f for f in sorted(root.joinpath(*below).rglob("*.py")) if "tests" not in f.parts]
    names = (".".join(f.relative_to(root.parent).with_suffix("").parts) for f in files)
    modules = {n.removesuffix(".__init__"): str(f) for n, f in zip(names, files, strict=True)}
    return {str(file): file.read_text(errors="replace") for file in files}, modules


def main(*packages):
    for package in packages or PACKAGES:
        sources, modules = project_of(package)
        began = time.perf_counter()
        for text in sources.values():
            ast.parse(text)
        parsing, costs = time.perf_counter() - began, []
        project = Project(sources, modules)
        for function in project.functions:
            for branch in (node for node in function.flow.nodes if node.is_branch and node.test):
                began = time.perf_counter()
                with budget.limited(_ENOUGH) as spent:
                    evaluate.truth(project, branch.test, function, evaluate.Known(1, 2))
                    trace_branch(project, branch, function)
                place = f"{Path(function.module.file).name}:{branch.test.lineno}"
                costs.append((time.perf_counter() - began, _ENOUGH - spent.left, place))
        lines, (worst, _, place) = sum(t.count("\n") for t in sources.values()), max(costs)
        total = sum(cost for cost, _, _ in costs)
        print(
            f"{package}: {lines:,} lines, parsed in {parsing:.1f} s; {len(costs):,} tests in "
            f"{total:.0f} s, median {statistics.median(c for c, _, _ in costs) * 1e3:.1f} ms, "
            f"worst {worst:.2f} s at {place}; most steps {max(s for _, s, _ in costs):,}; "
            f"{total / sum(s for _, s, _ in costs) * 1e6:.1f} µs a step",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
