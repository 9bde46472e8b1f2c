name: efpn
rounds: 3
