name: bifpn
rounds: 3
