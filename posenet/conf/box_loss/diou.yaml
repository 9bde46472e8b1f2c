name: diou
