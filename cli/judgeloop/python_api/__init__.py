"""`judgeloop.train`: a recipe made of Python's objects, and run by `judgeloop run` in a child process.

training   The function and its result.
settings   Keywords as the sections of a recipe.
rows       Lists and datasets as files.
functions  Reward functions as a file that a `python` grader loads.
child      The child process, its output and its end.
"""
