"""The HTML report. Python does all the judging, and the page only shows it."""
