"""The cache folder on the SSD. Knows no source."""
