"""What SLURM, LSF, PBS and the launchers of distributed jobs say in their variables."""
