name: emrf
groups: 32  # at most: the largest divisor of the width is taken
