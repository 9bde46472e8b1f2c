name: wiou
version: 3
alpha: 1.9
delta: 3.0
settle_share: 0.3  # fraction of the run over which the running mean decays by 95%
