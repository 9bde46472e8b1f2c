name: task_aligned
top_k: 10
score_power: 0.5
overlap_power: 6.0
