"""What a cause is given: a job, with the analysis of why its ranks parted."""

from functools import cached_property

from whyhang.diagnose import parting
from whyhang.diagnose.job import Job


class Case(Job):
    @cached_property
    def parting(self) -> parting.Parting | None:
        """Within the user's own code."""
        return parting.find(self)

    @cached_property
    def with_libraries(self) -> "Case":
        """The same job, with the source of its frameworks read as if it were the user's."""
        return Case(self.snapshot, self.world, reads_libraries=True)
