"""One optimizer step: gradients, AWP, clipping, optimizers, schedules, EMA and the count of steps."""
