"""`petsctorch memory`: report a script's memory per rank, compare reports, or estimate a grid's."""

import argparse
import dataclasses
import functools
import json
import os
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

from petsctorch.cli.petsc_options import parse_on_all_ranks
from petsctorch.cli.reserved_stdout import reserved_stdout
from petsctorch.memory import comparison, mprof_files, outputs, sections
from petsctorch.memory.estimate import memory_estimate
from petsctorch.memory.job import Job
from petsctorch.memory.report import Report
from petsctorch.memory.saved import load_report
from petsctorch.memory.units import format_size, parse_size
from petsctorch.runtime.atomic import require_writable
from petsctorch.runtime.launcher import launcher_rank
from petsctorch.runtime.output import say_on_stderr

_OVER_LIMIT = 3
_SECONDS_FOR_FIRST_RANK = 5
_STANDARD_OUTPUT = "-"
_FOR_ESTIMATE = ("ranks", "dof", "ghost", "fields", "periodic", "index_bytes", "scalar_bytes")
_USAGE = """petsctorch memory [FLAG ...] SCRIPT [ARGUMENT ...]
       petsctorch memory [FLAG ...] --from RECORDS_OR_JSON
       petsctorch memory [FLAG ...] --compare BEFORE AFTER
       petsctorch memory --estimate 512x512x512 [--ranks N] [--dof N] [--ghost N] [--fields N]"""


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _grid(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d{1,18}([x×,]\d{1,18}){0,2}", text):
        raise argparse.ArgumentTypeError(f"expected sizes such as 512x512x256, not {text!r}")
    return tuple(map(int, re.split("[x×,]", text)))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="petsctorch memory",
        usage=_USAGE,
        description="Run a script, unedited, and report which rank, line and object hold memory.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--json", metavar="FILE", help="save JSON; with no file, print it alone on standard output")
    add("--html", metavar="FILE", help="save a self-contained page")
    add("--mprof", metavar="FOLDER", type=Path, help="save each rank's timeline for mprof plot")
    add(
        "--function",
        metavar="NAME",
        action="append",
        help="measure this function line by line: NAME in the script, or MODULE:NAME; repeatable",
    )
    add("--limit", metavar="SIZE", type=_size, help="exit with 3 if a rank's peak is over SIZE")
    add("--records", metavar="FOLDER", type=Path, help="keep the ranks' records here")
    add("command", nargs=argparse.REMAINDER, help="the script, its arguments and PETSc's options")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--from", dest="saved", metavar="PATH", type=Path, help="report on an earlier run")
    add("--compare", nargs=2, metavar=("BEFORE", "AFTER"), type=Path, help="compare two reports")
    add("--estimate", metavar="SIZES", type=_grid, help="estimate a grid's memory per rank")
    add = parser.add_argument_group("with --estimate").add_argument
    for name in ("ranks", "dof", "ghost", "fields"):
        add(f"--{name}", metavar="N", type=int, help="default: 1")
    add("--periodic", action="store_true", default=None, help="every axis wraps")
    add("--index-bytes", type=int, choices=(4, 8), help="default: 4, or 8 if the grid needs it")
    add("--scalar-bytes", type=int, choices=(4, 8, 16), help="default: 8")
    return parser


def _with_bare_json_spelled_out(argv: list[str]) -> list[str]:
    """Keep `--json sim.py` from taking the script for the file to write."""
    for position, word in enumerate(argv):
        if word.endswith(".py"):
            break
        following = argv[position + 1] if position + 1 < len(argv) else "--"
        if word == "--json":
            is_bare = following.startswith("--") or following.endswith(".py")
            # Among the script's own arguments it is none of our business.
            if is_bare and not _parser().parse_known_args(argv[:position])[0].command:
                return [*argv[: position + 1], _STANDARD_OUTPUT, *argv[position + 1 :]]
            break
    return argv


def main(argv: list[str]) -> int:
    arguments = parse_on_all_ranks(_parser(), _with_bare_json_spelled_out(argv))
    if arguments.command[:1] == ["--"]:
        del arguments.command[0]
    try:
        script = _checked(arguments)
    except (ValueError, OSError):
        # As a rule rank 0 reports the same fault, and the launcher ends this rank as it waits.
        # But a file may be missing on this node alone.
        if launcher_rank():
            time.sleep(_SECONDS_FOR_FIRST_RANK)
        raise
    if launcher_rank() and not script:
        return 0
    with reserved_stdout(arguments.json == _STANDARD_OUTPUT) as out:
        if script:
            publish = functools.partial(_publish, arguments, out)
            return Job(arguments.command, arguments.records).run(
                script, arguments.function or [], publish
            )
        if arguments.estimate:
            return _estimate(arguments, out)
        if arguments.compare:
            return _compare(arguments, out)
        return _publish(arguments, out, load_report(arguments.saved))


def _checked(arguments: argparse.Namespace) -> str | None:
    """Refuse now what would fail after the run. Return the script's path, if there is one."""
    if bool(arguments.command) == bool(arguments.saved or arguments.compare or arguments.estimate):
        raise ValueError("give either a script, or one of --from, --compare and --estimate")
    _refuse_idle_flags(arguments)
    script = arguments.command[0] if arguments.command else None
    if script and not os.path.isfile(script):
        # An installed Python program, such as petsctorch itself.
        script = shutil.which(script)
        if script is None:
            raise FileNotFoundError(f"cannot read the script {arguments.command[0]}: no such file")
    for flag in ("json", "html"):
        path = getattr(arguments, flag)
        if path is not None and (flag, path) != ("json", _STANDARD_OUTPUT):
            if path.endswith(".py") or os.path.realpath(path) == os.path.realpath(script or "/"):
                raise ValueError(f"--{flag} names the file to write, which cannot be {path}")
            require_writable(path)
            setattr(arguments, flag, os.path.abspath(path))
    if arguments.mprof:
        arguments.mprof = arguments.mprof.absolute()
        mprof_files.prepare(arguments.mprof)
    return script


def _refuse_idle_flags(arguments: argparse.Namespace) -> None:
    for names, partner, is_given in (
        (("function", "records"), "a script", arguments.command),
        (("html", "mprof"), "a script or with --from", arguments.command or arguments.saved),
        (("limit",), "a script, --from or --compare", not arguments.estimate),
        (_FOR_ESTIMATE, "--estimate", arguments.estimate),
    ):
        for name in names:
            if getattr(arguments, name) is not None and not is_given:
                raise ValueError(f"--{name.replace('_', '-')} goes with {partner}")


def _emit(arguments: argparse.Namespace, out: TextIO, data: str, text: Callable[[], str]) -> None:
    """Save or print the JSON, and print `text()` unless the JSON has standard output."""
    if arguments.json not in (None, _STANDARD_OUTPUT):
        outputs.save(arguments.json, data)
    shown = data if arguments.json == _STANDARD_OUTPUT else text()
    encoding = out.encoding or "utf-8"
    out.write(shown.encode(encoding, "replace").decode(encoding))
    out.flush()


def _publish(arguments: argparse.Namespace, out: TextIO, report: Report) -> int:
    # Under mpiexec, a message that follows the JSON can take a piece of it along.
    early = _against_limit(report, arguments.limit) if arguments.json == _STANDARD_OUTPUT else None
    _emit(arguments, out, outputs.as_json(report), lambda: outputs.as_text(report))
    if arguments.html:
        outputs.save(arguments.html, outputs.as_html(report))
    if arguments.mprof:
        mprof_files.save(arguments.mprof, report)
    return _against_limit(report, arguments.limit) if early is None else early


def _against_limit(report: Report, limit: int | None) -> int:
    if limit is None:
        return 0
    if (report["peak_rss"] or 0) > limit:
        finding = f"rank {report['worst_rank']} peaked at {format_size(report['peak_rss'])}, over"
    elif not all(rank["peak_rss"] for rank in report["ranks"]):
        finding = "some ranks left no record, and may be over"
    else:
        return 0
    say_on_stderr(f"petsctorch memory: {finding} the limit of {format_size(limit)}")
    return _OVER_LIMIT


def _compare(arguments: argparse.Namespace, out: TextIO) -> int:
    before, after = map(load_report, arguments.compare)
    data = json.dumps({"version": 1, "figures": comparison.compare_reports(before, after)})
    section = comparison.comparison_section(before, after)
    _emit(arguments, out, data + "\n", lambda: outputs.section_text(section))
    return _against_limit(after, arguments.limit)


def _estimate(arguments: argparse.Namespace, out: TextIO) -> int:
    given = {name: vars(arguments)[name] for name in _FOR_ESTIMATE}
    given = {name: value for name, value in given.items() if value is not None}
    estimate = memory_estimate(arguments.estimate, **given)
    fields = given.get("fields", 1)
    rows = {
        "one DMDA": estimate.dmda,
        "one global Vec": estimate.global_vec,
        "one local Vec": estimate.local_vec,
        "one Field": estimate.field,
        f"plain: a DMDA, with {fields} global and {fields} local Vec(s)": estimate.plain,
        f"light: a Grid, with {fields} Field(s)": estimate.light,
    }
    layout, owned = ("×".join(map(str, sizes)) for sizes in (estimate.proc_sizes, estimate.owned))
    section = sections.Section(
        f"Estimated memory on the fullest of {layout} ranks, which owns {owned} points",
        ["", "size>"],
        [[label, format_size(nbytes)] for label, nbytes in rows.items()],
        ["Imports, matrices and solvers come on top."],
    )
    if estimate.index_bytes == 8:
        section.notes.append("For a PETSc built with --with-64-bit-indices.")
    data = json.dumps({"version": 1, "basis": "estimated", **dataclasses.asdict(estimate)})
    _emit(arguments, out, data + "\n", lambda: outputs.section_text(section))
    return 0
