name: dwr
site: backbone.p2
