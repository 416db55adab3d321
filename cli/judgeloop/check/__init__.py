"""`judgeloop check` tries everything that can fail, before any GPU time. It loads no model weights.

command        The command line. For several recipes, `differences` says how they differ.
checks         Runs the others in order, and gathers what they find in a `report`.
machine        Checks imports, programs, addresses, write access and disk space.
mirror         Checks access to the mirror, and finds the run that it would restore.
policy         Measures the model, and checks that the engine can serve it with a long enough context.
plan           Counts the run's rows, steps and validations.
rows           Checks every row against its grader.
judging        Makes a real call to the judge for each task, with one of the `trial_requests`.
workload       Renders what the judge will send about a sample of the rows.
savings        Tries the provider's flex tier and prompt cache.
judge_context  Checks that the longest row and response fit the judge's context.
episodes       Plays a real episode in each environment.
forecast       Forecasts the judge's calls and `bill`, and what keeps the learner from waiting for it.
memory         Estimates the bytes on the GPU and on disk.
hardware       Compares that estimate with a machine's GPUs and main memory, and checks its driver.
"""
