"""Under Lightning, Accelerate, Transformers, FSDP and DTensor: the user's line, and their own terms."""

import importlib.util
import sys

import pytest

from tests.support.jobs import PYTHON, free_port, marked_line, script, torch_release

pytestmark = pytest.mark.job


def needs(module):
    absent = sys.executable != PYTHON or importlib.util.find_spec(module) is None
    return pytest.mark.skipif(absent, reason=f"needs {module}")


LIGHTNING = """
import lightning as L

class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def training_step(self, batch):
        {step}
        return self.layer(batch).sum()

if __name__ == "__main__":  # Lightning calls init_process_group
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy={strategy!r}, max_epochs=3, logger=False,
                        enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(Net(), DataLoader(torch.arange(16.0).view(8, 2) % 4))
"""


@needs("lightning")
def test_lightning_a_key_that_one_rank_logs(jobs):
    step = "if self.global_rank == 1:  # cause\n            self.log('odd', 1.0, on_step=False, on_epoch=True, sync_dist=True)"
    text = script(LIGHTNING.format(step=step, strategy="ddp"))
    result = jobs.run(jobs.plain(text))
    assert result.verdict == ("divergent-branch", [1], marked_line(text)), result.stderr
    assert "rank_zero_only=True" in result.error["fix"]


@pytest.mark.slow
@needs("lightning")
def test_lightning_a_stream_that_is_shorter_on_one_rank(jobs):
    stream = "class Stream(torch.utils.data.IterableDataset):\n    def __iter__(self):\n        return iter(torch.ones(4 - dist.get_rank(), 2))\n"
    text = LIGHTNING.format(step="pass", strategy="ddp").replace(
        "torch.arange(16.0).view(8, 2) % 4))", "Stream()))  # cause"
    )
    text = script(stream + text)
    result = jobs.run(jobs.plain(text))
    assert result.verdict == ("uneven-inputs", [1], marked_line(text)), result.stderr


@pytest.mark.slow
@needs("lightning")
def test_lightning_checkpoints_that_are_on_for_one_rank(jobs):
    text = LIGHTNING.format(step="pass", strategy="ddp").replace(
        "enable_checkpointing=False, enable_progress_bar=False)",
        "enable_checkpointing=int(os.environ['RANK']) == 0)  # cause",
    )
    result = jobs.run(jobs.torchrun(text := script(text)))
    assert result.verdict == ("divergent-branch", [0], marked_line(text)), result.stderr


@needs("accelerate")
@pytest.mark.slow
def test_accelerate_launch_a_break_on_one_process(jobs):
    text = script("""
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)  # calls init_process_group
    model, loader = accelerator.prepare(nn.Linear(2, 1), DataLoader(torch.arange(24.0).view(12, 2)))
    for batch in loader:
        accelerator.backward(model(batch).sum())
        if batch.max() > 10:  # cause
            break
    accelerator.wait_for_everyone()
    """)
    launch = [
        PYTHON,
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes=2",
        "--main_process_ip=127.0.0.1",
    ]
    result = jobs.run([*launch, f"--main_process_port={free_port()}", jobs.write(text)])
    assert result.verdict == ("divergent-branch", [1], marked_line(text)), result.stderr
    assert "accelerator.check_trigger()" in result.error["fix"]


@needs("transformers")
def test_transformers_a_callback_that_stops_one_process(jobs):
    text = script("""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Net(nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).sum()}

    class Deadline(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if args.process_index == 1 and state.global_step == 2:  # cause
                control.should_training_stop = True

    args = TrainingArguments("out", use_cpu=True, ddp_backend="gloo", per_device_train_batch_size=1,
                             save_strategy="no", report_to="none", disable_tqdm=True)  # calls init_process_group
    Trainer(Net(2, 1), args, train_dataset=[{"x": torch.ones(2)}] * 12, callbacks=[Deadline()]).train()
    dist.barrier()
    """)
    result = jobs.run(jobs.forked(text))
    assert result.verdict == ("divergent-branch", [1], marked_line(text)), result.stderr
    assert "`control`" in result.error["fix"]


@pytest.mark.slow
def test_a_branch_inside_an_unknown_library_is_shown_beside_the_users_call(jobs):
    library = jobs.folder / "site-packages"
    library.mkdir()
    (library / "loops.py").write_text(
        "def fit(step, batches, target):\n    for batch in batches:\n        score = step(batch)\n"
        "        if score < target:\n            break\n"
    )
    text = script("""
    sys.path.append(os.path.abspath("site-packages"))
    import loops

    loops.fit(lambda batch: train_step(batch).item(), DataLoader(torch.full((4, 2), float(rank))), 0.5)  # cause
    dist.barrier()
    """)
    result = jobs.run(jobs.forked(text))
    assert result.verdict[:2] == ("divergent-branch", [0]), result.stderr
    assert "loops.py:4 in fit" in result.stderr
    assert result.verdict[2] == marked_line(text)


@pytest.mark.slow
def test_fsdp1_a_state_dict_on_one_rank(jobs):
    text = script("""
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

    sharded = FSDP(nn.Linear(4, 4), device_id=torch.device("cpu"))
    sharded(torch.ones(1, 4)).sum().backward()
    if rank == 0:  # cause
        with FSDP.summon_full_params(sharded):
            pass
    dist.barrier()
    """)
    assert jobs.run(jobs.forked(text)).verdict == ("divergent-branch", [0], marked_line(text))


@pytest.mark.versions
def test_fsdp2_and_dtensor_a_norm_that_one_rank_gathers(jobs):
    text = script("""
    from torch.distributed._composable.fsdp import fully_shard
    from torch.distributed.device_mesh import init_device_mesh

    sharded = fully_shard(nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,)))
    for step in range(3):
        sharded(torch.ones(1, 4)).sum().backward()
        if rank == 1 and step == 1:  # cause
            print(sharded.weight.grad.norm().full_tensor())
    """)
    if torch_release() < (2, 6):
        pytest.skip("FSDP2 needs CUDA on this torch")
    assert jobs.run(jobs.forked(text)).verdict == ("divergent-branch", [1], marked_line(text))


@pytest.mark.slow
def test_a_pipeline_stage_that_sends_too_few_is_blamed_not_those_behind_it(jobs):
    text = script("""
    dist.init_process_group("gloo")
    rank, message = dist.get_rank(), torch.ones(2)
    for batch in DataLoader(torch.tensor([1.0, 0.0 if rank == 0 else 1.0, 1.0])):
        if not batch.any():  # cause
            continue
        if rank > 0:
            dist.recv(message, rank - 1)
        if rank < 2:
            dist.send(message, rank + 1)
    dist.barrier()
    """)
    result = jobs.run(jobs.forked(text, 3))
    assert result.verdict == ("divergent-branch", [0], marked_line(text)), result.stderr
