"""`judgeloop prepare` turns ABForge's raw rows, or answers that scored well, into training files."""
