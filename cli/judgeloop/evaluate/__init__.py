"""`judgeloop eval`: a verdict for each of a model's answers, alone or against another model's.

imported      Answers that `infer` did not write, as a file like its own.
evaluation    Their scores.
head_to_head  Their wins over a baseline's.
tally         What a scores file adds up to, for each task and source.
"""
