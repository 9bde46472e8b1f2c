name: siou
