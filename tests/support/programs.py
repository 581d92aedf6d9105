"""Jobs that the tests on one machine and on several have in common."""

import sys

EARLY_STOP = """
def validate(epoch):
    batches = DataLoader(torch.tensor([1.0, 1.0 + epoch if rank == 1 else 1.0 - epoch]))
    return sum(batch.item() for batch in batches)

for trial in range(2):
    best = float("inf")
    for epoch in range(4):
        train_step(torch.ones(4, 2))
        loss = validate(epoch)
        if loss > best:  # cause
            break
        best = loss
    model = DDP(nn.Linear(2, 1))
"""
FOR_EVER = """
for step in range(10**9):
    train_step(torch.ones(4, 2))
    if rank == 0 and step % 200 == 20:
        print("training", flush=True)
"""


def hurried(notice_after=60):
    """The command, with a node taken for mute after eight seconds in place of thirty."""
    code = (
        "from whyhang.watcher.nodes import inquiry; inquiry.MUTE_AFTER = 8; "
        f"from whyhang.watcher import decision; decision.AFTER = decision.AFTER_AGREEING = {notice_after}; "
        "from whyhang.cli import main; main()"
    )
    return [sys.executable, "-c", code]


def patched(module, assignment):
    """The command, after `module.assignment` has run."""
    code = f"import whyhang.{module} as m; m.{assignment}; from whyhang.cli import main; main()"
    return [sys.executable, "-c", code]
