"""Compares stagec with other runtimes. docs/performance.md describes the method."""

from __future__ import annotations

import argparse
import re
import sys
import time

from benchmarks import levels, report, results, settings, suites
from benchmarks.harness import measure
from benchmarks.publish import publish
from benchmarks.results import Result
from benchmarks.suite import Suite
from benchmarks.suites import limits
from benchmarks.worker import BenchmarkError
from stagec.support.system import usable_cores


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    known = ", ".join(suites.names())
    add("suites", nargs="*", metavar="SUITE", help=f"of {known}; default: all but the surveys")
    add("--peers", nargs="*", metavar="PEER", help="only the peers whose names contain these words")
    add("--only", metavar="PATTERN", help="only the cases that this regular expression finds")
    add("--rounds", type=int, metavar="N", help="turns of each contender; 0 shows saved results")
    add("--threads", type=int, default=min(2, usable_cores()), metavar="N", help="default: 2")
    add("--slow", action="store_true", help="add the peers that take minutes, but for MAX")
    add("--max", action="store_true", help="add MAX, which `make .venv-max` installs")
    add("--cap-peers", action="store_true", help="hold the peers to STAGEC_CPU_LEVEL too")
    add("--write", action="store_true", help="put the saved results into docs/performance.md")
    return parser


def _is_named(peer: str, word: str) -> bool:
    return word.lower() in peer.lower()


def _chosen_peers(suite: Suite, options: argparse.Namespace) -> list[str]:
    def is_chosen(peer: str) -> bool:
        if peer in suite.on_request and not (options.max if peer == "MAX" else options.slow):
            return False
        return options.peers is None or any(_is_named(peer, word) for word in options.peers)

    return list(filter(is_chosen, suite.peers))


def _check(options: argparse.Namespace, chosen: dict[str, Suite]) -> None:
    """Raises `ValueError` for options that make no sense."""
    if options.rounds is not None and options.rounds < 0:
        raise ValueError("--rounds must be at least 0")
    if not 1 <= options.threads <= usable_cores():
        raise ValueError(f"--threads must be from 1 to {usable_cores()}")
    if options.cap_peers:
        levels.chosen_level()
    peers = {peer for suite in chosen.values() for peer in suite.peers}
    for word in options.peers or []:
        if not any(_is_named(peer, word) for peer in peers):
            raise ValueError(f"no peer is named {word!r}; there are {', '.join(sorted(peers))}")
    cases = [case.name for suite in chosen.values() for case in suite.cases]
    if not any(re.search(options.only or "", case) for case in cases):
        raise ValueError(f"{options.only!r} matches none of these cases:\n" + "\n".join(cases))


def _show(suite: Suite, result: Result) -> None:
    parts = report.section(suite, result), report.worst_gaps(suite, result)
    for part in filter(None, [*parts, report.circumstances(result)]):
        print(part, end="\n\n", flush=True)


def _run(chosen: dict[str, Suite], options: argparse.Namespace) -> None:
    """Measures and prints each suite. Only a run with all cases and peers, uncapped, is saved."""
    settings.apply(options.threads)
    if options.cap_peers:
        print(levels.cap_peers(levels.chosen_level()), end="\n\n")
    machine = measure(limits.SUITE, limits.SUITE.cases, [], limits.SUITE.rounds)
    for name, suite in chosen.items():
        cases = [case for case in suite.cases if re.search(options.only or "", case.name)]
        if not cases:
            continue
        started = time.perf_counter()
        rounds = options.rounds or suite.rounds
        result = measure(suite, cases, _chosen_peers(suite, options), rounds)
        result.flops_per_second, result.bytes_per_second = limits.best_rates(machine)
        print(f"{name} took {time.perf_counter() - started:.0f} s", file=sys.stderr)
        _show(suite, result)
        if options.only is None and options.peers is None and not options.cap_peers:
            results.save(name, result)


def main(arguments: list[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    if unknown := set(options.suites) - set(suites.names()):
        parser.error(f"no suite is named {min(unknown)!r}; there are {', '.join(suites.names())}")
    chosen = {name: suites.load(name) for name in options.suites or suites.names()}
    if not options.suites:
        chosen = {name: suite for name, suite in chosen.items() if not suite.is_survey}
    try:
        _check(options, chosen)
    except (ValueError, re.error) as error:
        parser.error(str(error))

    if options.rounds == 0:
        for name, result in results.load_all().items():
            if name in chosen:
                _show(chosen[name], result)
    else:
        try:
            _run(chosen, options)
        except BenchmarkError as error:
            sys.exit(str(error))
    if options.write:
        publish(results.load_all())


if __name__ == "__main__":
    main()
