import pickle

import pytest

from benchmarks import suites
from benchmarks.__main__ import main


@pytest.mark.parametrize("name", suites.names())
def test_every_entrant_of_a_suite_can_be_sent_to_a_worker(name):
    suite = suites.load(name)
    contenders = {**suite.ours, **suite.peers}
    assert len({case.name for case in suite.cases}) == len(suite.cases)
    for case in suite.cases:
        for entrant in suite.entrants(case, suite.on_request):
            assert callable(pickle.loads(pickle.dumps(contenders[entrant])))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gpt3", "no suite is named 'gpt3'"),
        ("call --peers onnx", "no peer is named 'onnx'"),
        ("call --only softmax", "matches none"),
        ("call --only (", "unterminated"),
        ("call --rounds -1", "at least 0"),
        ("call --threads 0", "must be from 1"),
    ],
)
def test_bad_options_are_refused(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments.split())
    assert message in capsys.readouterr().err
