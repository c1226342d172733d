"""The names in a run's log that mean something to its readers."""

FINAL = "final_"  # starts the validation metrics of the final weights
TEST = "test_"  # starts their test metrics
RESULT_PREFIXES = (FINAL, TEST)  # logged once at the end, and replaced when the run predicts again
TIME = "time/"  # starts the timings
PHASES = ("data", "forward", "backward", "update", "evaluation", "saving")  # their seconds are among the timings
NOT_CURVES = ("step", "curr_step", "batch_weight")  # they place or weigh a line, and no view draws them
