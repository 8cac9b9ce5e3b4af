from tests.examples.scripts import run_example


def test_shared_block():
    output = run_example("shared_block.py").stdout
    assert (output.count("func.func"), output.count("call @double")) == (2, 3)
    assert output.splitlines()[-1] == "[8.0, 16.0, 24.0, 32.0]"


def test_per_site_weights():
    assert run_example("per_site_weights.py").stdout == "[20.0]\n"
