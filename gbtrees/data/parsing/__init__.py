"""From text to numbers, dates and durations, for the estimators and the command line alike."""
