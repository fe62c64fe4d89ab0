"""Times fusedloss beside its peers, and writes JSON, a table and a plot."""

import argparse
import json
import os
import re
import sys
from pathlib import Path


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--filter", default="", help="a regular expression for 'group/case'")
    parser.add_argument("--quick", action="store_true", help="one case in eight, no torch.compile")
    parser.add_argument("--every", type=int, default=1, help="run one case in this many")
    parser.add_argument("--skip", default="^$", help="a regular expression for peers to leave out")
    parser.add_argument("--random", type=int, metavar="SEED", help="draw shapes from this seed")
    parser.add_argument("--regression", action="store_true", help="fits, log densities and hvp")
    parser.add_argument("--language", action="store_true", help="small pretrained language models")
    parser.add_argument("--specialised", action="store_true", help="claims, lifetimes, scores, ...")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float64"])
    parser.add_argument("--threads", type=int, help="CPUs for every contender; by default, all")
    parser.add_argument("--avx2", action="store_true", help="hold every contender to AVX2")
    parser.add_argument("--out", action="store_true", help="reuse the gradient's memory")
    parser.add_argument("--resume", action="store_true", help="keep the cases that --output has")
    parser.add_argument("--output", type=Path, default=Path("results/bench.json"))
    return parser.parse_args()


def prepare_process(options: argparse.Namespace) -> None:
    """The libraries read these settings when they are imported."""
    for name in [name for name in os.environ if name.startswith("OPENBLAS_")]:
        del os.environ[name]  # such a setting can hold NumPy to an older CPU's kernels
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"  # XLA remarks on every slow compilation
    if options.threads:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
        os.environ["OMP_NUM_THREADS"] = str(options.threads)
    if options.avx2:
        os.environ.update(
            FUSEDLOSS_ISA="avx2",
            # torch would reuse code that it compiled for wider vectors, and get wrong answers.
            TORCHINDUCTOR_CACHE_DIR=str(Path("build/inductor-avx2").resolve()),
            ATEN_CPU_CAPABILITY="avx2",
            XLA_FLAGS="--xla_cpu_max_isa=AVX2",
            NPY_DISABLE_CPU_FEATURES="X86_V4 AVX512_ICL AVX512_SPR",
        )


def main() -> None:
    options = parse()
    prepare_process(options)
    from bench import (
        contest,
        fitting,
        front_ends,
        kernels,
        language,
        large,
        regression,
        report,
        specialised,
        steps,
    )

    if options.random is None:
        modules = kernels, steps, front_ends, large, fitting
        cases = [case for module in modules for case in module.cases(options)]
    else:
        cases = [*kernels.random_cases(options), *front_ends.random_cases(options)]
    cases = [*regression.cases(options)] if options.regression else cases
    cases = [*language.cases(options)] if options.language else cases
    cases = [*specialised.cases(options)] if options.specialised else cases
    cases = [case for case in cases if re.search(options.filter, f"{case.group}/{case.name}")]
    if options.quick:
        cases = [case for case in cases if not case.slow]
        options.every, options.skip = 8 if not options.filter else 1, f"{options.skip}|compile"
    cases = cases[:: options.every]

    run = report.new_run()
    if options.resume:
        saved = json.loads(options.output.read_text())
        if changed := [key for key in run if key != "rows" and saved[key] != run[key]]:
            sys.exit(f"cannot resume {options.output}, which differs in: {', '.join(changed)}")
        run = saved
    done = {(row["group"], row["case"]) for row in run["rows"]}
    for number, case in enumerate(cases, 1):
        if (case.group, case.name) in done:
            continue
        print(
            f"[{number}/{len(cases)}] {case.group}/{case.name}: ",
            end="",
            file=sys.stderr,
            flush=True,
        )
        row = contest.hold(case, options.skip)
        print(report.summary(row), file=sys.stderr)
        run["rows"] += [row] if row["times"] else []
        report.save(run, options.output)  # so that an interrupted run is not lost
    report.publish(run, options.output)


if __name__ == "__main__":
    main()
