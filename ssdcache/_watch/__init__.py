"""Counters, warnings and log lines: why is the GPU waiting?"""
