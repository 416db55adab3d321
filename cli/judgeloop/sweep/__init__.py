"""`judgeloop sweep`: a run for each combination of some settings, and then their ranking."""
