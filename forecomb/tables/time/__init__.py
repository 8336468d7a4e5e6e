"""Dates, periods and calendars."""
