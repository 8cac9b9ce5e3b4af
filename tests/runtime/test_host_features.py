"""The features of the host that only the system can tell of."""

import ctypes
import sys
from types import SimpleNamespace

import pytest

from stagec.runtime import target as targets
from stagec.support.llvm import llvm
from tests.kernels import emulated_amx


@pytest.mark.parametrize("answer", [0, -1])
def test_amx_is_a_feature_only_if_the_system_consents(answer, monkeypatch):
    class Features:
        flatten = staticmethod(lambda: f"+avx2,{emulated_amx.FEATURES}")

    class Library:
        @staticmethod
        def syscall(*arguments):
            assert [x.value for x in arguments] == [158, 0x1023, 18]
            return answer

    monkeypatch.setattr(llvm, "get_host_cpu_features", Features)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: Library)
    monkeypatch.setattr(sys, "platform", "linux")
    host = targets.detected_target.__wrapped__()
    obstacle = targets.describe_cpu(host.triple, host.cpu, Features.flatten()).obstacle_on(host)
    assert ("+amx" in host.features) == (answer == 0)
    assert obstacle is None if answer == 0 else "does not let it use AMX" in obstacle


def test_dot_products_of_aarch64_come_from_the_auxiliary_vector(monkeypatch):
    library = SimpleNamespace(getauxval=lambda number: {16: 1 << 20, 26: 1 << 13}[number])
    listed = SimpleNamespace(flatten=lambda: "+neon")
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: listed)
    monkeypatch.setattr(llvm, "get_process_triple", lambda: "aarch64-unknown-linux-gnu")
    monkeypatch.setattr(ctypes, "CDLL", lambda _: library)
    monkeypatch.setattr(sys, "platform", "linux")
    assert targets.detected_target.__wrapped__().features == "+neon,+dotprod,+i8mm"
