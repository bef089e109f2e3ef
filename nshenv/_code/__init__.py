"""Git's commands and their output, the working tree, the rule for what is code, and the patch."""
