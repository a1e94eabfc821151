import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from bptt_engine.network.linear import linear


@settings(deadline=None, derandomize=True, max_examples=60, database=None)
@given(
    leading=st.lists(st.integers(0, 15), max_size=2),
    sizes=st.lists(st.integers(0, 80), min_size=1, max_size=3),
    width=st.integers(1, 150),
)
@example(leading=[64, 64], sizes=[64, 16], width=10)
@example(leading=[250], sizes=[256, 30], width=1030)
def test_linear_matches_float64(leading, sizes, width):
    torch.manual_seed(0)
    tensors = [torch.randn(sum(sizes), width), torch.randn(width), *(torch.randn(*leading, size) for size in sizes)]
    upstream = torch.randn(*leading, width)

    def run(dtype):
        weight, bias, *parts = leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in tensors]
        outputs = linear(parts, weight, bias)
        return [tensor.double() for tensor in (outputs, *torch.autograd.grad(outputs, leaves, upstream.to(dtype)))]

    assert_close(run(torch.float32), run(torch.float64), rtol=1e-4, atol=1e-3)


def test_a_row_is_identical_alone_and_joined():
    state, inputs, weight, bias = torch.randn(200, 64), torch.randn(200, 9), torch.randn(73, 21), torch.randn(21)
    together = linear((state, inputs), weight, bias)
    alone = torch.stack([linear(row, weight, bias) for row in torch.cat([state, inputs], dim=1)])
    assert torch.equal(together, alone)
    assert_close(together, state @ weight[:64] + inputs @ weight[64:] + bias, atol=1e-4, rtol=1e-4)


def test_only_what_wants_a_gradient_gets_one():
    state, inputs = torch.randn(4, 5, 3).transpose(0, 1).requires_grad_(), torch.randn(5, 4, 2)
    weight, bias = torch.randn(5, 7), torch.randn(7)
    linear((inputs, state), weight, bias).sum().backward()
    assert_close(state.grad, weight[2:].sum(1).expand(5, 4, 3))
    assert inputs.grad is None and weight.grad is None


@pytest.mark.parametrize(("shapes", "width"), [([(4, 2)], 7), ([(4, 3)], 6), ([(4, 2), (5, 1)], 7)])
def test_shapes_that_do_not_fit_are_refused(shapes, width):
    with pytest.raises(ValueError, match="do not fit"):
        linear([torch.zeros(shape) for shape in shapes], torch.zeros(3, 7), torch.zeros(width))
