"""The step loop, the scheduler, the sampler and text decoding."""
