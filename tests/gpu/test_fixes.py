"""The edit that a verdict prints runs on NCCL, whether or not the script has chosen its GPU."""

import pytest

from tests.gpu.support import script
from tests.support.jobs import marked_line

pytestmark = [pytest.mark.gpu, pytest.mark.job]

FAULTS = {
    "a vote": """
data = torch.ones(5, 2)
data[2] = float("nan") if rank == 1 else 1.0
for batch in DataLoader(data):
    if not batch.isfinite().all():  # cause
        continue
    train_step(batch)
""",
    "a flag": """
for step in range(5):
    train_step(torch.ones(4, 2))
    if rank == 0:  # cause
        if step == 2:
            break
""",
    "an average": """
for batch in DataLoader(torch.linspace(4, 0, 16).view(8, 2) + rank):
    train_step(batch)
    loss = batch.mean().item()
    if loss < 2:  # cause
        break
""",
}


@pytest.mark.parametrize(
    ("name", "sets_device"), [("a vote", True), ("a flag", False), ("an average", False)]
)
def test_the_job_finishes_with_the_edit(jobs, name, sets_device):
    text = script(FAULTS[name] + "dist.all_reduce(ones(9))", sets_device=sets_device)
    result = jobs.run(jobs.forked(text))
    assert result.verdict[::2] == ("divergent-branch", marked_line(text)), result.stderr
    jobs.run(jobs.forked(jobs.mended(result.error))).assert_healthy()
