"""The benchmark of growth, on small programs."""

from benchmarks import scaling
from benchmarks.workloads import large


def test_every_program_and_every_step_is_measured():
    assert {job.make for job in scaling.JOBS} == {*large.LAYERS, *large.NODES, *large.TOKENS}
    steps = {step for job in scaling.JOBS for step in job.steps.split()}
    assert steps == {name for name in vars(scaling.Trial) if not name.startswith("_")}
    assert list(scaling.take_steps(scaling.JOBS[0], 2)) == scaling.JOBS[0].steps.split()


def test_growth_is_relative_to_the_job():
    linear, quadratic = (
        scaling.Job(large.causal, 8192, "tokens", call_growth=n) for n in (10, 100)
    )
    assert scaling.growth(linear, "call", 1, 100) == 10
    assert scaling.growth(quadratic, "call", 1, 100) == 1
    assert scaling.growth(quadratic, "memory", 100, 10_000) == 10
