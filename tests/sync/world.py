"""One job that runs every scenario, under `whyhang run`."""

from tests.support.jobs import ROOT, Jobs


class World:
    def __init__(self, folder, size, backend):
        self._folder, self._size, jobs = folder, size, Jobs(folder)
        jobs.env["PYTHONPATH"] = f"{ROOT}:{ROOT / 'src'}"
        text = f"from tests.sync.ranks import main\nmain({backend!r})"
        try:
            self._result = jobs.run(jobs.forked(text, size))
        finally:
            jobs.clean_up()

    def assert_holds(self, name):
        outcomes = [file.read_text() for file in self._folder.glob(f"{name}.*")]
        assert outcomes == ["holds"] * self._size, (
            "\n".join(outcomes) or self._result.stderr[-2000:]
        )

    def assert_no_alarm(self):
        result = self._result
        assert (result.status, result.errors) == (0, []), result.stderr
        assert result.report["ranks"] == (self._size if self._size > 1 else 0)
