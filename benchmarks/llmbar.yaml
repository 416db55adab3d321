# The demo's embedded judge, asked for general instruction following. docs/audit.md has its audit on LLMBar.
judge:
  backend: {kind: embedded, model: google/flan-t5-base}
  tasks:
    instructions:
      grader: rubric
      criteria: ['Does the response follow the instruction correctly?']
