# @package _global_
defaults:
  - subway
  - _self_

scale: n
