defaults:
  - enabled
  - _self_

learnable: true
