name: hferb
site: neck.p3
