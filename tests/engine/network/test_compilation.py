"""Kernels in fresh processes: for other processors, and from the cache."""

import os
import subprocess
import sys

import pytest
from llvmlite.binding import get_host_cpu_features

from bptt_engine.network.simd import WIDTH

CHECK = """
import copy, torch
from bptt_engine.network.linear import linear
from bptt_engine.network.recurrent import Recurrent
from bptt_engine.network.simd import WIDTH

def run(core, dtype, lanes):
    torch.manual_seed(1)
    shapes = [(9, lanes, 11), (48, 21), (21,)]
    inputs, weight, bias = (torch.randn(*shape).to(dtype).requires_grad_() for shape in shapes)
    state = torch.zeros(lanes, core.state_size, dtype=dtype)
    outputs, state = core.run(inputs, state, (9 - torch.arange(lanes) % 10).numpy())
    loss = linear((outputs, inputs), weight / 8, bias).sin().sum() + state.sum()
    return [outputs, state, *torch.autograd.grad(loss, [inputs, weight, bias, *core.parameters()])]

torch.manual_seed(0)
for cell in ("lstm", "lru"):  # Between them, they use every operation on vectors.
    core = Recurrent(cell, 11, 37, 2)
    for lanes in (1, 23):
        expected = run(copy.deepcopy(core).double(), torch.float64, lanes)
        torch.testing.assert_close(run(core, torch.float32, lanes), expected, check_dtype=False, rtol=1e-3, atol=2e-4)
print("width", WIDTH)
"""


def check(**environment):
    result = subprocess.run(
        [sys.executable, "-c", CHECK], env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_generic_code_is_right_and_a_second_start_compiles_nothing(tmp_path):
    environment = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    first, second = check(**environment), check(**environment)
    assert "width 4" in first and "data saved" in first
    assert "data saved" not in second
    assert second.count("data loaded") == first.count("data saved")


@pytest.mark.skipif("+avx2" not in get_host_cpu_features().flatten(), reason="this processor has no AVX2")
@pytest.mark.skipif(WIDTH == 8, reason="the other tests run this code")
def test_avx2_code_is_right(tmp_path):
    assert "width 8" in check(
        NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx,+avx2,+fma", NUMBA_CACHE_DIR=str(tmp_path)
    )
