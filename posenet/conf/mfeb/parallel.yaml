name: parallel_mfeb
site: backbone.p4
reduction: 16
