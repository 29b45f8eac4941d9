"""Running a scheduler's output on a device: the executor, the model runner and the sampler."""
