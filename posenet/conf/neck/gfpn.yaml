name: gfpn
