# MolForge: a supervised adapter on a 4-bit Qwen3.5-2B goes on learning on an OpenEnv server. One GPU.
# Run on a CPU only: with a tiny Qwen3.5 on a toy server, and with MolForge's scripted expert on its real one.
#
#   uvicorn server.app:app --port 8000     # in MolForge's checkout. docs/tool-servers.md has its variables
#   judgeloop run recipes/molforge.yaml    # with your adapter, and the `quantize` and `linear-attention` extras

model:
  name: Qwen/Qwen3.5-2B
  quantization: nf4
  adapter: ../data/molforge/sft-adapter   # or null, to start from the base model

data:
  train: molforge/rows.jsonl   # they are all alike: a group's seed picks its scenario
  chat_template_args: {enable_thinking: false}
  system_prompt: |-
    You lead a medicinal chemistry team. At each turn, write one action as a single JSON object, and nothing else.
    The lead_chemist may edit, submit, restart or defer. Only the assay_planner may run_assay.
    Leave out `messages`: they are added for you. Submit only what has been assayed for each constraint.
    The fragments of each slot:
    - warhead: acrylamide, reversible_cyanoacrylamide, nitrile, vinyl_sulfonamide
    - hinge: azaindole, pyridine, fluorophenyl, quinazoline
    - solvent_tail: morpholine, piperazine, cyclopropyl, dimethylamino
    - back_pocket: methoxy, chloro, trifluoromethyl, cyano
    The cost of each assay: evaluate_properties 50, evaluate_novelty 80, search_literature 100,
    estimate_synthesizability 120, dock_target 300, assay_toxicity 2000, run_md_simulation 2500.

environments:
  molforge:
    kind: openenv
    url: http://127.0.0.1:8000   # a server plays two episodes at a time, so list several
    # The server takes no seed. Its resets go round three scenarios, or draw variants of them if it was started
    # with MOLFORGE_TRAINING_RANDOMIZATION=1.
    reset_cycle: 30
    actions: json                # the adapter writes bare JSON, and not its chat template's tags
    file: molforge/team.py
    mistake_reward: -1           # what the server charges for an invalid action
    max_turns: 11                # one more than the longest variant, so that stalling is never the cheapest end
    max_tokens: 16384
    # A whole observation has thousands of tokens.
    observation_fields:
      - scenario_id
      - task_brief
      - current_molecule
      - step_index
      - max_steps
      - remaining_budget
      - visible_metrics
      - constraint_status
      - last_transition_summary
    # The reward is the sum of the steps'. If the server runs on `openenv` in place of `openenv-core`, which sends
    # no metadata, its graders can be added: {metadata.terminal_grader_scores.submission_score: 1}
    reward_fields: {}

# Unlike vLLM, the embedded engine samples from the very 4-bit weights that are trained on.
rollout: {engine: embedded, max_new_tokens: 768}

train:
  steps: 80
  prompts_per_step: 4
  group_size: 8
  learning_rate: 2e-5
  optimizer: adamw8bit
