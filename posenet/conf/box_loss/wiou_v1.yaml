name: wiou
version: 1
