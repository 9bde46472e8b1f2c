name: pan
rounds: 1
