"""Trains, saves and resumes, once through stock torch and once through each way of ours."""

import torch

import tensorkeep as tk


def train(model, optimizer, seed):
    """Returns what the model then computes."""
    torch.manual_seed(seed)
    dtype = next(model.parameters()).dtype
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(4, 64, dtype=dtype)).square().mean().backward()
        optimizer.step()
    return model(torch.ones(1, 64, dtype=dtype)).detach()


def assert_resumes_as_stock(build, folder, *, allow=(), train=train):
    """`build` returns a new model and optimizer. Each resume starts fresh, and after some steps."""

    def stock(model, optimizer):
        saved = torch.load(folder / "stock.pt", weights_only=False)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])

    def from_stocks_file(model, optimizer):
        tk.load_into(model, folder / "stock.pt", allow=allow)
        saved = tk.load(folder / "stock.pt", weights_only=True, allow=allow)
        tk.restore_optimizer(optimizer, saved["optimizer"], model)

    def from_checkpointer(model, optimizer):
        with tk.Checkpointer(folder / "run", allow=allow) as checkpointer:
            assert checkpointer.restore(model=model, optimizer=optimizer).step == 3

    model, optimizer = build()
    train(model, optimizer, 0)
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(saved, folder / "stock.pt")
    with tk.Checkpointer(folder / "run", allow=allow) as checkpointer:
        checkpointer.save(3, model=model, optimizer=optimizer)

    for has_stepped in (False, True):
        results = []
        for resume in (stock, from_stocks_file, from_checkpointer):
            torch.manual_seed(1)
            model, optimizer = build()
            if has_stepped:
                train(model, optimizer, 2)
            resume(model, optimizer)
            results.append(train(model, optimizer, 3))
        assert results[0].isfinite().all()
        assert [torch.equal(results[0], ours) for ours in results[1:]] == [True, True]


def network():
    return torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.Tanh(), torch.nn.Linear(128, 64))
