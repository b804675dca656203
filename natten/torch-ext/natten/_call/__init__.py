"""What a call is: its records, and the checks of its arguments."""
