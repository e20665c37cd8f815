"""`petsctorch bench`: run benchmarks and print their tables."""

import argparse
import ast
import json
from pathlib import Path

from rich.console import Console
from rich.table import Table as RichTable

import petsctorch.bench
from petsctorch.bench import multigrid
from petsctorch.bench._launch import in_new_process, leave_job
from petsctorch.bench._refusal import CannotRunHereError
from petsctorch.bench._table import Table
from petsctorch.runtime.launcher import launcher_rank
from petsctorch.runtime.output import say_on_stderr


def _summaries() -> dict[str, str]:
    """Read each benchmark's first line from its file, since importing one may start MPI."""
    summaries = {}
    for path in sorted(Path(petsctorch.bench.__file__).parent.glob("[a-z]*.py")):
        docstring = ast.get_docstring(ast.parse(path.read_text(encoding="utf-8"))) or ""
        summaries[path.stem.replace("_", "-")] = docstring.partition("\n")[0]
    return summaries


def _print(table: Table) -> None:
    shown = RichTable(title=table.title, caption=table.method, box=None, caption_justify="left")
    columns = list(dict.fromkeys(column for row in table.rows for column in row))
    for column in columns:
        shown.add_column(column.replace("_", " "), justify="right", overflow="fold")
    for row in table.rows:
        shown.add_row(*(_cell(row.get(column)) for column in columns))
    Console(markup=False, highlight=False).print(shown, "")


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.3g}"
    return "-" if value is None else str(value)


def main(argv: list[str]) -> int:
    summaries = _summaries()
    parser = argparse.ArgumentParser(
        prog="petsctorch bench",
        description="Measure petsctorch beside the best alternative, in turn, in one run. "
        "Benchmarks start the ranks they need.",
        epilog="benchmarks:\n" + "\n".join(f"  {name:18}{job}" for name, job in summaries.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", nargs="?", choices=summaries, metavar="NAME", help="default: all")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument(
        "--quick", action="store_true", help="use tiny sizes: checks that it runs, not its speed"
    )
    parser.add_argument(
        "--case", action="append", help="run only this case of multigrid; it may be repeated"
    )
    arguments = parser.parse_args(argv)
    if arguments.case and arguments.name != "multigrid":
        parser.error("--case is for the benchmark multigrid")
    if unknown := set(arguments.case or ()) - set(multigrid.CASES):
        parser.error(f"--case must be among {', '.join(multigrid.CASES)}, not {min(unknown)}")
    cases = {"cases": arguments.case} if arguments.case else {}
    if launcher_rank():
        return 0
    leave_job()

    results = {}
    for name in [arguments.name] if arguments.name else summaries:
        module = f"petsctorch.bench.{name.replace('-', '_')}"
        try:
            results[name] = in_new_process(module, "run", quick=arguments.quick, **cases)
        except CannotRunHereError as refusal:
            say_on_stderr(f"petsctorch bench: {name} cannot run here: {refusal}")
            if arguments.name:
                return 1
            continue
        if not arguments.json:
            for table in results[name]:
                _print(Table(**table))
    if arguments.json:
        print(json.dumps({"version": 1, "quick": arguments.quick, "benchmarks": results}, indent=1))
    return 0
