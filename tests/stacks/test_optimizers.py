"""Optimizers from other libraries resume as they do with stock torch."""

import pytest
import torch

from tests.stacks.resuming import assert_resumes_as_stock, network

pytestmark = pytest.mark.stacks

OPTIMIZERS = {
    "pytorch_optimizer.Lookahead": lambda kind, weights: kind(torch.optim.AdamW(weights), k=2),
    "pytorch_optimizer.OrthoGrad": lambda kind, weights: kind(torch.optim.AdamW(weights)),
    "pytorch_optimizer.CAME": None,  # factored
    "pytorch_optimizer.SM3": None,  # one vector for each axis
    "pytorch_optimizer.SOAP": None,  # lists of matrices
    "pytorch_optimizer.Prodigy": None,  # state in its groups
    "pytorch_optimizer.MADGRAD": None,  # state of no parameter
    "schedulefree.AdamWScheduleFree": None,
    "schedulefree.ScheduleFreeWrapper": lambda kind, weights: kind(torch.optim.SGD(weights)),
    "prodigyplus.ProdigyPlusScheduleFree": None,  # factored the other way round
    "transformers.optimization.Adafactor": None,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_resumes(name, tmp_path):
    module, _, attribute = name.rpartition(".")
    kind = getattr(pytest.importorskip(module), attribute)

    def build():
        model, make = network(), OPTIMIZERS[name]
        weights = list(model.parameters())
        optimizer = make(kind, weights) if make else kind(weights)
        if hasattr(optimizer, "train"):
            optimizer.train()
        return model, optimizer

    assert_resumes_as_stock(build, tmp_path)
