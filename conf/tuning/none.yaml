# @package _global_
tuning: null
