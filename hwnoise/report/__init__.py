"""The HTML report and CSV export."""
