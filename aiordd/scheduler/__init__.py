"""Which task runs where and when, as a state machine with no I/O and no clock."""
