"""What a user's process has set in torch changes no answer, and is left as it was."""

import pytest
import torch
from torch_geometric import nn as pyg

from rgat_bench import Predictor
from tests.plugins import Plain
from tests.users import plain_graph, whole_graph_output

PRODUCTS = torch.backends.cuda.matmul


@pytest.fixture
def tf32():
    """NVIDIA's containers turn this on."""
    PRODUCTS.allow_tf32 = True
    yield
    PRODUCTS.allow_tf32 = False


def uses_tf32():
    is_recent = hasattr(torch.backends, "fp32_precision")
    return PRODUCTS.fp32_precision == "tf32" if is_recent else PRODUCTS.allow_tf32


def test_a_backend_computes_without_tf32_and_the_user_keeps_it(golden, tf32):
    seen = []

    class Notes(Plain):
        def predict(self, seeds):
            seen.append(uses_tf32())
            return super().predict(seeds)

    with Predictor(**golden.options, backend=Notes, device="cpu") as predictor:
        predictor.predict([1])
        assert (set(seen), uses_tf32()) == ({False}, True)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"backend": "fused", "fanouts": [99, 99]}, {"backend": "pyg"}])
def test_fp32_is_fp32_on_cuda(tf32, options):
    data, module = plain_graph(), pyg.GraphSAGE(12, 256, 2, 64)
    expected = whole_graph_output(module, data)
    with Predictor(dataset=data, model=module, **options, device="cuda") as predictor:
        torch.testing.assert_close(predictor.predict(), expected, rtol=0, atol=1e-5)
    rows = torch.randn(256, 256, device="cuda")
    assert (rows @ rows - (rows.double() @ rows.double())).abs().max() > 1e-3  # it is on again
