# Scores rank poses, not boxes.
defaults:
  - task_aligned
  - _self_

oks_in_metric: 2.0  # the exponent of OKS in the metric that selects anchor points
oks_in_score: 1.0   # the weight of OKS, against IoU, in the target score
