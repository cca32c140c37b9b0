"""Readers of instrument exports, spreadsheets and array files."""
