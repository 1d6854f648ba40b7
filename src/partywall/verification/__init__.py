"""Ways of checking that a reply followed from its own job, and from nothing else."""
