name: mfeb
site: backbone.p4
