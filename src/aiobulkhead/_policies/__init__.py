"""Control laws. They do no I/O and read no clock: both clocks are arguments."""
