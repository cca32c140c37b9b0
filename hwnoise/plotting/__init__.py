"""Figure style and reusable plots."""
