"""Runs benchmark suites, saves their results as JSON and prints them as Markdown. Progress goes to stderr."""

import argparse
import math
import sys
from pathlib import Path

from . import harness, suites

FILTERS = ("case", "workload", "contender", "workers")


def positive(text):
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def comma_separated(text):
    return text.split(",")


def make_parser():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="suite", help=f"any of {', '.join(suites.NAMES)} (default: all)")
    for name in FILTERS:
        add(f"--{name}", type=comma_separated, action="extend", metavar="A,B", help=f"keep cases with this {name}")
    add("--scale", type=positive, default=1.0, help="multiplies the sample counts; the targets are set for 1")
    add("--timeout", type=positive, default=300.0, help="seconds that one case may take (default: 300)")
    add("--output", type=Path, help="default: build/benchmarks/results, or .../partial if filtered or scaled")
    add("--list", action="store_true", help="list the cases and run nothing")
    add("--saved", action="store_true", help="print the saved results and run nothing")
    add("--check", action="store_true", help="exit with 1 unless every target holds")
    return parser


def choose_cases(parser, options):
    """The chosen suites' cases, without those that lack a filter's argument or have another value for it."""
    if unknown := [name for name in options.suites if name not in suites.NAMES]:
        parser.error(f"there is no suite {unknown[0]!r}; choose from {', '.join(suites.NAMES)}")
    plan = [(name, case) for name in options.suites or suites.NAMES for case in suites.load(name).cases(options.scale)]
    labels = [{"case": case.function.__name__, **case.arguments} for _, case in plan]
    filters = {name: getattr(options, name) for name in FILTERS if getattr(options, name)}
    for name, values in filters.items():
        known = sorted({str(label[name]) for label in labels if name in label})
        if unknown := [value for value in values if value not in known]:
            parser.error(f"no case has --{name} {unknown[0]}; these suites have: {', '.join(known) or 'none'}")
    chosen = {}
    for (suite, case), label in zip(plan, labels, strict=True):
        if all(str(label.get(name)) in values for name, values in filters.items()):
            chosen.setdefault(suite, []).append(case)
    if not chosen:
        parser.error("no case passes all the filters; --list shows the cases")
    return chosen


def run_suite(suite, cases, options):
    results = run_cases(suite, cases, options.timeout)
    if follow_ups := getattr(suites.load(suite), "follow_ups", None):
        results += run_cases(suite, list(follow_ups(results, options.scale)), options.timeout)
    return results


def run_cases(suite, cases, timeout):
    results = []
    for position, case in enumerate(cases, start=1):
        print(f"[{suite} {position}/{len(cases)}] {case}", end="", file=sys.stderr, flush=True)
        results.append(result := harness.run(case, timeout))
        print(f": {result['status']}, {result['wall']:.1f} s", file=sys.stderr)
    return results


def show(suite, record):
    """Prints a suite's report and returns its targets."""
    machine, results = record["machine"], record["results"]
    report = suites.load(suite).report(results)
    print(f"## {suite}\n")
    print(
        f"`{record['command']}` on {machine['cores']} cores of {machine['processor']}, "
        f"{machine['memory'] / 2**30:.0f} GiB, Python {machine['python']}, torch {machine['versions']['torch']}.\n"
    )
    if record["scale"] != 1:
        print(f"The scale is {record['scale']:g}; the targets are set for 1.\n")
    print(f"{report}\n")
    absent = {}
    for result in results:
        if result["status"] != "ok":
            who = result.get("contender", result["case"])
            absent.setdefault((who, result["status"], result["reason"]), []).append(result)
    for (who, status, reason), group in absent.items():
        where = ", ".join(dict.fromkeys(result["workload"] for result in group if "workload" in result))
        log = f" (see {group[0]['log']})" if "log" in group[0] else ""
        print(f"- {who}{f' on {where}' if where else ''} {status}: {reason}{log}")
    print(end="\n" if absent else "", flush=True)
    return report.targets


def is_our_failure(result):
    return result["status"] == "failed" and result.get("contender", "epochless").startswith("epochless")


def main():
    parser = make_parser()
    options = parser.parse_args()
    chosen = choose_cases(parser, options)
    if options.list:
        print("\n".join(f"{suite}: {case}" for suite, cases in chosen.items() for case in cases))
        return 0
    # A quick look must not overwrite the results of a whole run.
    partial = options.scale != 1 or any(getattr(options, name) for name in FILTERS)
    folder = options.output or harness.build_folder() / ("partial" if partial else "results")
    verdicts, failed = [], False
    for suite, cases in chosen.items():
        if not options.saved:
            record = harness.save(folder, suite, options.scale, run_suite(suite, cases, options))
        elif (folder / f"{suite}.json").exists():
            record = harness.load(folder, suite)
        else:
            parser.error(f"{folder} has no results of {suite}; run it without --saved")
        verdicts += [target.verdict for target in show(suite, record)]
        failed |= any(map(is_our_failure, record["results"]))
    held, missed, unmeasured = map(verdicts.count, ("holds", "MISSED", "not measured"))
    print(f"Targets: {held} held, {missed} missed, {unmeasured} not measured. The results are in {folder}.")
    return int(failed or (options.check and held < len(verdicts)))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
