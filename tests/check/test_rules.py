"""Each rule on its page's example, and on variations with their healthy look-alikes."""

import textwrap

import pytest

from benchmarks.recall import checked
from tests.support.jobs import script
from tools import cause_pages


def found(body, **others):
    files = {"train.py": script(body)} | {
        f"{name}.py": textwrap.dedent(t) for name, t in others.items()
    }
    lines = {name: text.split("\n") for name, text in files.items()}
    return [
        (f.kind.value, f.severity.value, lines[f.cause.file][f.cause.line - 1].endswith("# cause"))
        for f in checked(files)
    ]


@pytest.mark.parametrize("kind", cause_pages.rules())
def test_the_example_is_flagged_and_its_fix_is_not(kind):
    faulty, mended = cause_pages.example(kind, cause_pages.rules()[kind])
    loader = "loader = DataLoader(data, sampler=torch.utils.data.DistributedSampler(data))\n"
    assert [each[0] for each in found(loader + faulty)] == [kind]
    assert found(loader + mended) == []


LOADER = "loader = DataLoader(data, sampler=DistributedSampler(data))\n"
BRANCH = ("divergent-branch", "error")
FAULTS = {
    "a helper that tells the rank": (*BRANCH, """
        def own_rank():
            if not dist.is_initialized():
                return 0
            return dist.get_rank()
        def report(value):
            dist.all_reduce(value)
        if own_rank() == 0 and verbose:  # cause
            report(torch.ones(1))
    """),
    "a flag in an object": (*BRANCH, """
        class Stopper:
            def see(self, loss):
                self.done = loss < 0.1
        stopper = Stopper()
        for batch in loader:
            stopper.see(train_step(batch).item())
            if stopper.done:  # cause
                break
    """),
    "the clock": (*BRANCH, """
        deadline = time.time() + 60
        while time.time() < deadline:  # cause
            train_step(data)
    """),
    "a draw that is seeded by the rank": (*BRANCH, """
        torch.manual_seed(7 + rank)
        if torch.rand(()) < 0.5:  # cause
            dist.barrier()
    """),
    "a reduce, which only its root gets": (*BRANCH, """
        for batch in loader:
            loss = train_step(batch)
            dist.reduce(loss, 0)
            if loss < 1:  # cause
                break
    """),
    "an object that only rank 0 has": (*BRANCH, """
        writer = open("log") if rank == 0 else None
        if writer is not None:  # cause
            dist.all_reduce(data)
    """),
    "a metric": (*BRANCH, """
        import torchmetrics
        accuracy = torchmetrics.Accuracy().to(rank)
        if rank == 0:  # cause
            print(accuracy.compute())
    """),
    "Fabric": (*BRANCH, """
        import lightning
        engine = lightning.Fabric()
        if engine.is_global_zero:  # cause
            engine.save("last.pt", {})
    """),
    "a file": ("divergent-branch", "warning", """
        if not os.path.exists("cache.pt"):  # cause
            torch.save(data, "cache.pt")
            dist.barrier()
    """),
    "a set": ("collective-mismatch", "error", """
        for name in set(metrics):  # cause
            dist.all_reduce(metrics[name])
    """),
    "two sides that both send first": ("wait-cycle", "error", """
        if rank == 0:
            dist.send(data, 1)  # cause
            dist.recv(data, 1)
        else:
            dist.send(data, 0)
            dist.recv(data, 0)
    """),
    "a fork after CUDA": ("fork-unsafe", "error", """
        import accelerate
        weights = torch.ones(1).cuda()
        accelerate.notebook_launcher(work)  # cause
    """),
    "a step for what is left": ("unsynced-gradients", "warning", """
        for step, batch in enumerate(loader, 1):
            if step % 4 != 0:
                with model.no_sync():
                    model(batch).sum().backward()
            else:
                model(batch).sum().backward()
                optimizer.step()
        optimizer.step()  # cause
    """),
}  # fmt: skip
HEALTHY = {
    "rank 0 first": """
        if rank != 0:
            dist.barrier()
        prepare()
        if rank == 0:
            dist.barrier()
    """,
    "asking whether the job is distributed": """
        if args.local_rank != -1:
            dist.barrier()
    """,
    "a helper that reduces, but not in one process": """
        def mean(value):
            if dist.get_world_size() < 2:
                return value
            total = value.clone()
            dist.all_reduce(total)
            return total
        for batch in loader:
            if mean(train_step(batch)) < 1:
                break
    """,
    "a helper that reduces in place, and one under a setting": """
        def share(value):
            dist.all_reduce(value)
        for batch in loader:
            loss, other = train_step(batch), train_step(batch)
            share(loss)
            if args.distributed:
                dist.all_reduce(other)
            if loss < 1 or other < 1:
                break
    """,
    "a decision that is broadcast": """
        for batch in loader:
            loss = train_step(batch)
            stop = [loss < 1 if rank == 0 else None]
            dist.broadcast_object_list(stop)
            if stop[0]:
                break
    """,
    "validation on all the data": """
        for epoch in range(3):
            train_step(data)
            if sum(model.module(x).sum() for x in DataLoader(data)) < 1:
                break
    """,
    "a draw with one seed": """
        torch.manual_seed(7)
        if torch.rand(()) < 0.5:
            dist.barrier()
    """,
    "a subgroup": """
        group = dist.new_group([0, 1])
        if rank < 2:
            dist.all_reduce(data, group=group)
    """,
    "the rank as a device or a label": """
        settings, step = Settings(rank), torch.zeros(1, device=rank).to(rank)
        if settings.save or step > 5:
            dist.barrier()
    """,
    "a model of rank 0's own": """
        def probe():
            nn.Linear(2, 1)(data).sum().backward()
        if rank == 0:
            probe()
    """,
    "a pipeline, and a ring that takes turns": """
        def stage():
            dist.recv(data, rank - 1)
            dist.send(data, rank + 1)
        if rank % 2:
            dist.send(data, (rank + 1) % 4)
            dist.recv(data, (rank - 1) % 4)
        else:
            dist.recv(data, (rank - 1) % 4)
            dist.send(data, (rank + 1) % 4)
    """,
    "whyhang.sync": """
        from whyhang import sync
        mean = sync.Mean()
        for epoch in range(3):
            with sync.steps(loader, model, optimizer) as loop:
                for batch in loop:
                    if batch.isnan().any():
                        continue
                    loop.backward(model(batch).sum())
                    mean.add({"x": batch.mean()})
                    sync.any(batch.max() > 1)
            if mean.compute()["x"] < 1:
                break
    """,
    "an error that ends the job": """
        for batch in loader:
            if batch.isnan().any():
                raise ValueError
            train_step(batch)
    """,
    "recursion": """
        def descend(depth):
            dist.barrier()
            return descend(depth - 1) if depth else climb(depth)
        def climb(depth):
            return descend(depth)
    """,
    "a comment": """
        if rank == 0:  # whyhang: ignore[divergent-branch]
            dist.barrier()
    """,
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_flagged_at_its_line(name):
    kind, severity, body = FAULTS[name]
    assert found(LOADER + textwrap.dedent(body)) == [(kind, severity, True)]


@pytest.mark.parametrize("name", HEALTHY)
def test_its_healthy_look_alike_is_not(name):
    assert found(LOADER + textwrap.dedent(HEALTHY[name])) == []


def test_values_and_models_are_followed_through_files_that_import_each_other():
    engine = """
        import train
        def epoch(net, batches):
            for batch in batches:
                loss = net(batch).sum()
                if loss > 9:  # cause
                    continue
                loss.backward()
    """
    assert found(LOADER + "import engine\nengine.epoch(model, loader)", engine=engine) == [
        (*BRANCH, True)
    ]
