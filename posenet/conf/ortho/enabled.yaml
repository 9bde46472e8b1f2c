name: ortho
site: neck.p4
reduction: 16
