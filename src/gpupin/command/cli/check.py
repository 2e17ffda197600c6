"""`gpupin check`: parse its options, then print the problems, print a patch, or apply the fixes."""

import gc
import sys

from gpupin.base.errors import BAD_USAGE
from gpupin.base.text import count, printable, say
from gpupin.command.check import fixing, formats, report
from gpupin.command.check.project import Result, check
from gpupin.command.check.rules import RULES
from gpupin.command.check.settings import KEYS, rules_named, settings_for
from gpupin.command.cli.parser import Parser

_EXAMPLES = """\
  gpupin check
  gpupin check --diff csrc/
  gpupin check --extend-select default-stream --ignore hard-coded-device
  gpupin check --rule missing-device-guard"""
_HELP = {
    "select": "use only these rules, or all",
    "extend-select": "use these rules too",
    "ignore": "leave these rules out",
    "exclude": "leave out files that match, as in .gitignore",
}
_FOR_PROGRAMS = {"json": formats.as_json, "github": formats.as_github, "sarif": formats.as_sarif}


def main(words: list[str]) -> int:
    parser = Parser("check", "Find device bugs in C++, CUDA, Python, notebooks and shell scripts.", _EXAMPLES)
    parser.add_argument("paths", nargs="*", metavar="PATH", help="files or folders (default: this folder)")
    parser.add_argument("--fix", action="store_true", help="make the safe edits")
    parser.add_argument("--diff", action="store_true", help="show those edits, and change nothing")
    for key in KEYS:
        metavar = "PATTERN" if key == "exclude" else "RULES"
        parser.add_argument(
            f"--{key}", dest=key, action="append", default=[], metavar=metavar, help=_HELP[key]
        )
    parser.add_argument("--rule", metavar="ID", help="explain a rule, or all")
    parser.add_argument(
        "--output-format",
        choices=["folded", "full", *_FOR_PROGRAMS],
        default="folded",
        metavar="FORMAT",
        help="folded (the default), full, json, github or sarif",
    )
    parser.add_argument("--json", dest="output_format", action="store_const", const="json", help="print JSON")
    args = parser.parse_intermixed_args(words)
    if args.rule is not None:
        named = rules_named([args.rule or "?"])
        print("\n\n".join(str(rule) for rule in RULES.values() if rule.id in named))
        return 0
    if args.diff and args.output_format in _FOR_PROGRAMS:
        parser.error("--diff prints a patch, so it cannot go with --json or --output-format")

    # The parsed program only grows, so the garbage collector would scan it repeatedly and free nothing.
    gc.disable()
    paths = args.paths or ["."]
    settings = settings_for(paths[0], vars(args))
    result, failed = check(paths, settings), False
    if args.diff:
        _show_diff(result)
    else:
        if args.fix and any(problem.edits for problem in result.problems):
            failed = not _fix(result)
            result = check(paths, settings)
        _show(result, args.output_format)
    return BAD_USAGE if failed else int(bool(result.problems or result.unchecked))


def _fix(result: Result) -> bool:
    """Apply the edits, and return whether every file could be written."""
    texts, written = fixing.edited(result.problems), set()
    for source, text in texts.items():
        try:
            fixing.write(source, text)
            written.add(source)
        except OSError as error:
            say(printable(f"{source.path} was left as it is: {error.strerror}"))
    fixed = [f for f in result.problems if f.edits and all(edit.source in written for edit in f.edits)]
    say(f"fixed {count(len(fixed), 'finding')} in {count(len(written), 'file')}")
    return len(written) == len(texts)


def _show_diff(result: Result) -> None:
    for source, text in fixing.edited(result.problems).items():
        for line in fixing.diff(source, text):
            if sys.stdout.isatty():
                print(printable(line.rstrip("\r\n").expandtabs()))
            else:  # `patch` needs the file's exact bytes
                sys.stdout.buffer.write(line.encode(errors="surrogateescape"))
    say(report.summary(result))


def _show(result: Result, output_format: str) -> None:
    if output_format in _FOR_PROGRAMS:
        sys.stdout.writelines(_FOR_PROGRAMS[output_format](result))
    else:
        for line in report.lines(result, folded=output_format == "folded"):
            print(printable(line))
