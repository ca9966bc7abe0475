"""A short, seeded run of the fuzzer and of the soak."""

import sys

import pytest
from conftest import BINARY

from tools.fuzz import fuzz
from tools.soak.subjects import subjects
from tools.soak.trial import trial


def test_damaged_inputs_are_taken_or_refused_by_every_parser():
    for target, outcomes in fuzz(BINARY, cases=300, seed=0):
        assert outcomes.keys() == {"taken", "refused"}, target


@pytest.mark.skipif(sys.platform != "linux", reason="it sets another process's limits")
def test_every_answer_is_the_lone_one_through_every_mishap(tmp_path):
    for subject in subjects(tmp_path):
        with trial(BINARY, subject, seed=0) as soaked:
            soaked.round()
            soaked.round()
            assert soaked.counts["equal answers"] and soaked.counts["full disk"] == 2
