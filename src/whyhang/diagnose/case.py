"""What a cause is given: a job, with the analysis of why its ranks parted."""

from functools import cached_property

from whyhang.diagnose import parting
from whyhang.diagnose.job import Job


class Case(Job):
    @cached_property
    def parting(self) -> parting.Parting | None:
        return parting.find(self)
