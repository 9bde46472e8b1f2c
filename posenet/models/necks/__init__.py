"""Necks: modules with `forward(maps) -> maps` and `channels`, the output widths, all keyed by stride.

`level_modules` maps a stride to the path of its first top-down fusion, which defines the sites `neck.p4` and `neck.p3`.
"""
