"""The watch: gathering what the observers in a run's processes log, and making a record of it."""
