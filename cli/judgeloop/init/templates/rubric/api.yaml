# recipe.yaml with a judge behind an API, which JUDGE_API_BASE, JUDGE_MODEL and JUDGE_API_KEY name.
extends: recipe.yaml

judge:
  backend: {kind: openai}
  tasks:
    advice:
      parts:
        rubric: {show_prompt: true}
