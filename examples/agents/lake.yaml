model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: lake.jsonl}
environment:
  fn: gymnasium
  args:
    id: FrozenLake-v1
    actions: [left, down, right, up]
    render_mode: ansi
    is_slippery: false
    desc: [SFH, FFF, HFG] # small enough that random moves sometimes reach the goal
  max_turns: 10
  max_tokens: 1024
trainer: {steps: 50, lr: 2e-5, prompts_per_step: 4}
rollout: {max_new_tokens: 32}
