"""Notices trouble in a running job, gathers evidence, and decides when to end the job."""
