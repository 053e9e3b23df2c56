"""What the processes of one run share: its state, counters and warnings."""
