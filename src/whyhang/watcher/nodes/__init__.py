"""One verdict for a job on many nodes, reached through the run folder that they share."""
