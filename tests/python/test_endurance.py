"""A short, seeded run of the fuzzer and of the soak."""

import sys

import pytest
from conftest import BINARY

from tools.fuzz import fuzz
from tools.soak.soak import soaking
from tools.soak.workloads import workloads


def test_damaged_inputs_are_taken_or_refused_by_every_parser():
    for target, outcomes in fuzz(BINARY, cases=300, seed=0):
        assert outcomes.keys() == {"taken", "refused"}, target


@pytest.mark.skipif(sys.platform != "linux", reason="it sets another process's limits")
def test_results_equal_an_idle_servers_through_every_injected_fault(tmp_path):
    for workload in workloads(tmp_path):
        with soaking(BINARY, workload, seed=0) as soaked:
            soaked.round()
            soaked.round()
            assert soaked.counts["equal answers"] and soaked.counts["full disk"] == 2
