"""`shrink --in-place --keep-newest` beside a `Checkpointer`."""

import torch

import tensorkeep as tk


def test_the_checkpoint_that_a_rolled_back_run_resumes_from_keeps_its_optimizer(tmp_path):
    optimizer = torch.optim.Adam((model := torch.nn.Linear(4, 4)).parameters())
    checkpointer = tk.Checkpointer(tmp_path, keep_last=9)
    for step in (10, 20, 30, 15):
        if step == 15:
            checkpointer.restore(step=10, model=model, optimizer=optimizer)
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        checkpointer.save(step, model=model, optimizer=optimizer)
    checkpointer.close()
    report = tk.shrink_in_place(tmp_path, drop_optimizer=True, keep_newest=True, force=True)
    assert [each.source[-5:] for each in report.files] == ["10.pt", "20.pt"]
    assert tk.Checkpointer(tmp_path).restore(model=model, optimizer=optimizer).step == 15
