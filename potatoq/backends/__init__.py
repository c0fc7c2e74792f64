"""Where results and chord counters are kept."""
