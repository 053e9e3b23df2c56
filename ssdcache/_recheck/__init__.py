"""The check that each pass makes of what its run would serve without asking the source."""
