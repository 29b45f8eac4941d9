"""One model on several ranks. Rank 0 schedules and samples, and the others follow its steps."""
