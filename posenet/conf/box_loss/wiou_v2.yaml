name: wiou
version: 2
gamma: 0.5
settle_share: 0.3  # fraction of the run over which the running mean decays by 95%
