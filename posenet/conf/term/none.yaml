# @package _global_
# A choice in this group adds entries to terms and gains. See docs/extending.md.
terms: {}
