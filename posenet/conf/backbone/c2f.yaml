name: c2f
