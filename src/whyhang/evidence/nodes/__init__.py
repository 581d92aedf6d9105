"""What the nodes of one job tell each other through the run folder."""
