"""A tower is a recurrent network with its lanes: `series` for numeric targets, `events` for all else."""
